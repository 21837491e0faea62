"""Where a result would be wrong, the default gives the right one, or refuses and says how to ask for it."""

import json
import lzma
import shutil
from pathlib import Path

import ctranslate2
import numpy as np
import peft
import pytest
import sentencepiece
import torch
from support.harness import (
    checkpoints,
    layout,
    manyheads,
    pairs_in,
    refused,
    scores_in,
    stored_pairs,
    tensors,
    write_pairs,
)
from support.parity import assert_same_logits
from support.their_models import load
from support.toy import write_random_model

from manyheads import Translator, UserError
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.run_config import load_run_config
from manyheads.data.corpora.languages import code_for
from manyheads.data.manifest import Manifest

RUN = Path("runs/small")
ONE_STEP = layout("train.steps=1 train.validate_every=0 data.clean.max_ratio=null")


def test_a_model_decodes_in_fp32_only_if_it_was_trained_in_it(small, trained, monkeypatch):
    monkeypatch.setattr("manyheads.backends.cpu.eager.CpuBackend._fastest_precision", lambda *_: "bf16")
    manyheads("train", small, *ONE_STEP[:2], "train.precision=bf16")
    for model, dtype in {trained: torch.float32, RUN: torch.bfloat16}.items():
        assert Translator(model)._ensemble.models[0].attention.dtype == dtype


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "int8"])
@pytest.mark.parametrize(
    "model",
    [
        {},
        {"positions": "relative", "norm_type": "rms"},
        {"experts": 4, "kv_heads": 1, "positions": "rotary", "window": 4},
    ],
    ids=["paper", "t5", "experts"],
)
def test_a_lines_translation_and_score_have_the_same_bits_in_any_batch(small, precision, model):
    write_random_model(Path("model"), small.parent / "data/tokenizer.model", max_positions=400, **model)
    lines = [source for source, _ in pairs_in(small.parent / "test")][:6]
    translator = Translator("model", precision=precision, max_tokens=12)
    together = translator.n_best([*lines, "the dog " * 140], 2)[:-1]
    assert translator.n_best(lines, 2, batch_size=1) == together == translator.n_best(lines[::-1], 2)[::-1]


def test_a_source_that_is_too_long_is_translated_in_parts(small, trained):
    sources = [source for source, _ in pairs_in(small.parent / "test")] * 3
    translator = Translator(trained)
    outcome = manyheads("translate", trained, "--as-is", stdin=" ".join(sources))
    assert "Only the first" not in outcome.err and outcome.out.count("\n") == 1
    assert len(outcome.out) > 0.6 * len(" ".join(translator.translate(sources))) > 1500


def test_a_corpus_that_runs_the_other_way_is_refused_unless_that_is_meant(project):
    Path("corpus.de-en.tsv").write_text("".join(f"{target}\t{source}\n" for source, target in pairs_in("train")))
    corpus = "data.train={path: corpus.de-en.tsv}"
    assert "should run from en to de, but its text runs the other way" in refused("prepare", project, corpus)
    assert "data.test.held-out" in refused("prepare", project, "data.test.held-out={source: test.de, target: test.en}")
    manyheads("prepare", project, corpus, "data.train.columns=[2, 1]")
    assert sorted(stored_pairs()) == sorted(pairs_in("train"))
    manyheads("prepare", project, corpus, "data.check_languages=false", "data.dir=meant")


def test_the_vocabulary_and_the_ratio_are_fitted_to_japanese(project, public_data):
    with lzma.open(public_data / "kyoto/train.tsv.xz", "rt") as file:
        Path("kyoto.tsv").write_text("".join(line for _, line in zip(range(4000), file, strict=False)))
    corpus = ("data.train={path: kyoto.tsv}", "data.source_lang=ja", "data.target_lang=en", "data.vocab_size=3000")
    command = ("prepare", project, *corpus, "data.valid=null", "data.test=null")
    manyheads(*command)
    manyheads(*command, "data.dir=earlier", "data.character_coverage=1", "data.length_ratio=1")
    fitted, earlier = (Manifest.of(Path(folder)) for folder in ("data", "earlier"))
    assert fitted.target_tokens / fitted.examples < 0.85 * earlier.target_tokens / earlier.examples
    assert fitted.dropped["ratio"] < earlier.dropped["ratio"] / 2


def test_a_test_set_that_came_late_is_scored_with_its_overlap(small, trained):
    pairs = pairs_in(small.parent / "train")
    new = pairs_in(small.parent / "test")
    write_pairs(Path("late"), [*pairs[:3], (pairs[3][0], "Anders."), ("Otherwise.", pairs[4][1]), *new[:4]])
    shutil.copytree(trained, RUN)
    out = manyheads("evaluate", RUN, "data.test.late={source: late.en, target: late.de}", "decode.beam=1").out
    assert "late (9 sentences, of which 5 were trained on)" in out
    assert {name: entry["trained_on"] for name, entry in scores_in(RUN).items()} == {"held-out": 0, "late": 5}


@pytest.mark.parametrize(
    ("lang", "code"),
    [
        ("ko", "kor_Hang"),
        ("no", "nob_Latn"),
        ("ps", "pbt_Arab"),
        ("qu", "quy_Latn"),
        ("zh-TW", "zho_Hant"),
        ("zh", "zho_Hans"),
    ],
)
def test_usual_codes_find_nllbs(lang, code):
    from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

    assert code_for(lang, FAIRSEQ_LANGUAGE_CODES, "language") == code


def test_traditional_chinese_is_not_taken_for_simplified(imported):
    with pytest.raises(UserError, match=r"no language for zh-TW.* are zh_CN"):
        Translator(imported("mbart50")[1], source_lang="en", target_lang="zh-TW")


@pytest.mark.parametrize("place", ["beside its base", "alone", "with no name"])
def test_an_adapter_of_peft_is_imported_with_its_base(imported, place):
    theirs = shutil.copytree(imported("bart")[0], Path("base").absolute())
    model, tokenizer = load(theirs)
    options = {"init_lora_weights": False, "use_rslora": True, "alpha_pattern": {"fc1": 3}}
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "fc1"], **options)).eval()
    if place == "with no name":
        model.peft_config["default"].base_model_name_or_path = model.base_model.model.name_or_path = ""
    model.save_pretrained(adapter := "base" if place == "beside its base" else "adapter")
    flags = ["--base=base"] if place == "with no name" else []
    if flags:
        assert "give that as --base" in refused("import", adapter, "--output=ours")
    manyheads("import", adapter, "--output=ours", *flags)
    assert_same_logits("ours", model, tokenizer, [("the dog runs", "der Hund läuft")])


def test_a_fine_tune_gets_fine_tunings_defaults_and_no_model_key_is_ignored(trained):
    start = {"train": {"init_from": trained}}
    assert load_run_config(start).optimizer == load_run_config({"extends": "fine-tune"} | start).optimizer
    assert load_run_config({"extends": "tiny"} | start).optimizer.warmup_steps == 500
    assert load_run_config(start, ["optimizer.warmup_steps=9"]).optimizer.lr == 1e-4
    assert load_run_config(start, ["train.lora.rank=2"]).optimizer.lr == 1e-3
    with pytest.raises(UserError, match=r"which has model\.d_ff=64\. Leave out d_ff"):
        load_run_config(start | {"model": {"d_ff": 128, "dropout": 0.2}})


def test_a_new_router_learns_within_a_frozen_part(small, trained):
    settings = layout(f"train.init_from={trained} train.freeze=encoder model.experts=2 train.checkpoint_every=1")
    manyheads("train", small, *settings, "train.steps=2", "train.validate_every=0")
    first, second = map(tensors, checkpoints(RUN))
    learning = [name for name in first if name.startswith("encoder.") and (first[name] != second[name]).any()]
    assert learning and all(".router." in name for name in learning)


@pytest.mark.parametrize("family", ["mt5", "marian", "nllb"])
def test_a_fine_tune_gains_the_characters_that_its_text_needs(project, imported, family):
    pair = ("The œuvre of Åsa.", "Das Œuvre von Åsa.")
    write_pairs(Path("train"), [*pairs_in("train"), pair])
    tag = ["data.train.0.tag=>>deu<<"] if family == "marian" else []
    held_out = ("data.valid=null", "data.test=null")
    said = manyheads("train", project, f"train.init_from={imported(family)[1]}", *ONE_STEP, *tag, *held_out).err
    assert "Added 3 characters" in said
    old, new = ModelFolder(imported(family)[1]).tokenizer(), ModelFolder.find(RUN).tokenizer()
    assert new.decode(new.encode_targets([pair[1]])[0]) == pair[1]
    others = [source for source, _ in pairs_in("test")]
    assert new.encode(others) == old.encode(others)
    manyheads("export", RUN, "--format=huggingface", "--output=out")
    tokenizer = load("out")[1]
    assert tokenizer.decode(tokenizer(pair[0]).input_ids, skip_special_tokens=True) == pair[0]


def test_a_tokenizer_that_names_no_type_gains_characters_and_a_student_takes_them(project, imported):
    shutil.copytree(imported("mt5")[0], "theirs")
    described = json.loads(Path("theirs/tokenizer.json").read_text())
    del described["model"]["type"]  # as in t5-small's
    Path("theirs/tokenizer.json").write_text(json.dumps(described))
    manyheads("import", "theirs", "--output=base")
    write_pairs(Path("train"), [*pairs_in("train"), ("Åsa.", "Åsa!")])
    tune = ("train", project, "train.init_from=base", *ONE_STEP)
    assert "Added 1 character" in manyheads(*tune, "train.lora.rank=2").err
    assert "different data.add_characters" in refused(*tune, "data.add_characters=false", "run_dir=other")
    assert "added 1 character" in manyheads("export", RUN, "--format=peft", "--output=adapter").out
    manyheads(*tune, f"train.loss={{name: distillation, teacher: {RUN}}}", "run_dir=student", "data.dir=own")
    assert ModelFolder.find(Path("student")).card.tokenizer_sha256 == ModelFolder.find(RUN).card.tokenizer_sha256


def test_a_score_that_does_not_suit_the_references_is_refused_before_training(project):
    write_pairs(Path("test"), [("The dog sees the cat.", "狗看见猫")])
    assert "tokenised BLEU needs spaces" in refused("run", project, "score.tokenised=lower-cased")
    assert not checkpoints(RUN)


def test_an_average_with_lora_is_the_mean_of_the_changes(small, trained):
    settings = "train.lora.rank=2 train.steps=3 train.checkpoint_every=1 train.validate_every=0 optimizer.lr=0.5"
    manyheads("train", small, f"train.init_from={trained}", *layout(settings))
    manyheads("average", RUN)
    for name in ("encoder.0.self_attention.qkv.weight", "decoder.1.feed_forward.down.weight"):
        each = [ModelFolder(folder).merged.read(name) for folder in checkpoints(RUN)]
        assert np.abs(each[0] - each[2]).max() > 0.01
        np.testing.assert_allclose(ModelFolder(RUN / "model").merged.read(name), np.mean(each, 0), atol=1e-5)


def test_exports_carry_the_decoding_settings(small, trained):
    sources = [source for source, _ in pairs_in(small.parent / "test")]
    for target in ("huggingface", "ctranslate2"):
        manyheads("export", trained, f"--format={target}", f"--output={target}")
    pieces = sentencepiece.SentencePieceProcessor("ctranslate2/tokenizer.model")
    options = json.loads(Path("ctranslate2/decoding.json").read_text())
    results = ctranslate2.Translator("ctranslate2").translate_batch(pieces.encode(sources, out_type=str), **options)
    found = [pieces.decode(result.hypotheses[0]) for result in results]
    assert np.mean(np.equal(found, Translator(trained).translate(sources, as_is=True))) >= 0.9
    theirs = load("huggingface")[0].generation_config
    assert theirs.num_beams == options["beam_size"] == 4 and theirs.max_length < 40
