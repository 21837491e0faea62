"""tokenizer.json as a run's tokenizer, and imported models with tokens added or taken away."""

from pathlib import Path

import numpy as np
import pytest
import tokenizers
from support.harness import layout, manyheads, pairs_in, refused, tensors
from support.parity import assert_same_ids, assert_same_logits
from support.their_models import LANGUAGES, load
from support.toy_tasks import write_task

from manyheads import Translator
from manyheads.checkpoint.model_folder import ModelFolder

OTHER_TEXT = ["A young sheep has thanked the strange teacher (12 €).", "Ein weißes Schaf dankt."]
FAMILIES = ["marian", "m2m100", "nllb", "mbart50", "bart", "mt5", "bert"]


def assert_transformers_agrees(model, family, texts):
    manyheads("export", model, "--format=huggingface", "--output=out")
    languages = LANGUAGES.get(family, ())
    theirs, tokenizer = load("out", languages)
    assert_same_ids(model, tokenizer, texts, texts if family != "bert" else (), languages or (None, None))
    assert_same_logits(model, theirs, tokenizer, [texts[:2]], languages)
    return tokenizer


def rows_by_piece(model):
    tokenizer = ModelFolder(Path(model)).tokenizer()
    return dict(
        zip(tokenizer.pieces(range(len(tokenizer))), tensors(Path(model))["embeddings.shared.weight"], strict=True)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trimmed_model_cuts_its_corpus_as_before_and_can_still_read_other_text(imported, project, family):
    ours = imported(family)[1]
    pairs = pairs_in("train")[:3]
    corpus = (
        ["data.train.0.rows=[1,3]"]
        if family != "bert"
        else ["data.train=[{path: train.en, rows: [1,3]}]", "data.valid=null", "data.test=null"]
    )
    manyheads("trim", ours, project, *corpus, "--output=trimmed")
    old, new = (ModelFolder(Path(folder)).tokenizer() for folder in (ours, "trimmed"))
    assert len(new) < len(old) - 20
    for encode, texts in zip(
        ("encode", "encode_targets")[: 1 + (family != "bert")], zip(*pairs, strict=True), strict=False
    ):
        before, after = ([each.pieces(ids) for ids in getattr(each, encode)(texts)] for each in (old, new))
        assert before == after
    assert new.decode(new.encode_targets(OTHER_TEXT)[1]) == old.decode(old.encode_targets(OTHER_TEXT)[1])
    before = rows_by_piece(ours)
    after = rows_by_piece("trimmed")
    np.testing.assert_equal(after, {piece: before[piece] for piece in after})
    assert_transformers_agrees("trimmed", family, OTHER_TEXT)


@pytest.mark.parametrize("family", FAMILIES)
def test_added_tokens_are_one_piece_and_start_from_their_spelling(imported, family):
    ours = imported(family)[1]
    Path("terms.txt").write_bytes("\ufeffibuprofen\r\n\r\n Zyx \r\n".encode())
    manyheads("extend", ours, "--token=<url>", "--tokens=terms.txt", "--output=more")
    old, new = (ModelFolder(Path(folder)).tokenizer() for folder in (ours, "more"))
    assert new.encode(OTHER_TEXT) == old.encode(OTHER_TEXT)
    assert [new.pieces(ids) for ids in new.encode(["<url>", "ibuprofen", "Zyx"])] == [["<url>"], ["ibuprofen"], ["Zyx"]]
    before, after = (tensors(Path(folder))["embeddings.shared.weight"] for folder in (ours, "more"))
    np.testing.assert_equal(after[: len(before)], before)
    np.testing.assert_allclose(after[-1], before[old.encode_words(["Zyx"])[0]].mean(0), atol=0.05 * before.std())
    assert_transformers_agrees("more", family, ["The dog takes ibuprofen at <url> now.", "Zyx bellt."])


@pytest.mark.parametrize(
    ("family", "code", "like"), [("nllb", "gsw_Latn", "deu_Latn"), ("marian", ">>gsw<<", ">>deu<<")]
)
def test_a_new_language_starts_as_another_and_can_be_trained(imported, project, family, code, like):
    manyheads("extend", imported(family)[1], f"--language={code}", "--like=de", "--output=more")
    rows = rows_by_piece("more")
    np.testing.assert_allclose(rows[code], rows[like], atol=0.01)
    settings = layout("data.target_lang=gsw train.steps=1 train.validate_every=0 data.clean.max_ratio=null")
    settings += layout("data.check_languages=false data.valid=null data.test=null")  # German stands in for it
    assert family == "marian" or "no language for gsw" in refused(
        "train", project, f"train.init_from={imported(family)[1]}", *settings
    )
    manyheads("train", project, "train.init_from=more", *settings, *[f"data.train.0.tag={code}"] * (family == "marian"))
    scores = [Translator("runs/small", target_lang=lang).score([OTHER_TEXT]) for lang in ("gsw", "de")]
    assert scores[0] != scores[1]
    manyheads("export", "runs/small", "--format=huggingface", "--output=out")
    languages = ("eng_Latn", code) if family == "nllb" else ()
    assert_same_logits("runs/small", *load("out", languages), [(f"{code} The dog.", "Der Hund.")])
    assert "does not have yet" in refused("extend", "more", f"--language={code}", "--output=again")


@pytest.mark.parametrize("task", [None, "language_modeling"])
def test_a_run_from_nothing_uses_a_tokenizer_json(project, task):
    learnt = tokenizers.ByteLevelBPETokenizer()
    learnt.train(["train.en", "train.de"], 400, show_progress=False)
    learnt.save("tokenizer.json")
    config = write_task("task", task) if task else project
    settings = layout(
        "data.tokenizer=tokenizer.json train.steps=2 data.subword_dropout=0.1"
        if not task
        else "data.tokenizer=tokenizer.json train.steps=2"
    )
    manyheads("train", config, *settings)
    ours = ModelFolder.find(Path("runs/small")).tokenizer()
    assert [ours.pieces(ids) for ids in ours.encode(OTHER_TEXT)] == [learnt.encode(text).tokens for text in OTHER_TEXT]
    manyheads("export", "runs/small", "--format=huggingface", "--output=out")
    assert_same_logits("runs/small", *load("out", trust_remote_code=True), [OTHER_TEXT])
    Path("broken.json").write_text("{}")
    assert "as a tokenizer.json" in refused(
        "prepare", config, "data.tokenizer=broken.json", "run_dir=other", "data.dir=new"
    )
