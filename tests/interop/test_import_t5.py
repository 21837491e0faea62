"""T5 as transformers has it: imported, decoded, fine-tuned and exported again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from support.harness import assert_follows, checkpoints, layout, manyheads, metric, pairs_in, refused, tensors
from support.parity import assert_same_logits, assert_same_tensors
from support.their_models import load
from support.toy_tasks import write_task
from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration, T5Tokenizer

from manyheads import Translator
from manyheads.data.tokenizers.hugging_face import HuggingFace

VARIANTS = {"original": {}, "gated": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "d_kv": 6}}


@pytest.fixture(scope="module")
def t5(small, tmp_path_factory):
    """Small random T5 models, as transformers saves them: the gated one in shards, with no spiece.model."""
    folder = tmp_path_factory.mktemp("t5")
    (folder / "original").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        input=f"{small.parent}/train.en,{small.parent}/train.de",
        model_prefix=folder / "original/spiece",
        num_threads=1,  # see their_models.py
        **{"vocab_size": 150, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2},
    )
    T5Tokenizer.from_pretrained(folder / "original").save_pretrained(folder / "gated")
    for name, options in VARIANTS.items():
        torch.manual_seed(0)
        shape = {"vocab_size": 256, "d_model": 32, "d_ff": 40, "num_layers": 2, "num_heads": 4, "d_kv": 8}
        model = T5ForConditionalGeneration(T5Config(**shape | options, decoder_start_token_id=0))
        if options:
            model.lm_head.weight = torch.nn.Parameter(torch.randn(256, 32) / 6)
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) * 0.05
        model.save_pretrained(folder / name, max_shard_size="50KB" if options else "1GB")
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_imported_model_has_transformers_logits_and_goes_back(t5, small, variant):
    assert (t5 / variant / "model.safetensors.index.json").exists() == (variant == "gated")
    manyheads("import", t5 / variant, "--output", "model")
    for target in ("huggingface", "ctranslate2"):
        assert (
            "greedy translations are ours" in manyheads("export", "model", "--format", target, "--output", target).out
        )
    pairs = pairs_in(small.parent / "train")
    long = tuple(" ".join(side) for side in zip(*pairs[:20], strict=True))
    model, tokenizer = load(t5 / variant)
    assert_same_logits("model", model, tokenizer, [*pairs[:3], long])
    assert_same_tensors(model, load("huggingface")[0])


def test_fine_tuning_follows_one_process_and_leaves_frozen_parts_alone(t5, project):
    manyheads("import", t5 / "gated", "--output", "start", "--prefix", "The dog:")
    settings = layout("train.init_from=start train.freeze=[encoder,decoder.1.feed_forward,emb*.shared] train.steps=4")
    settings += layout("train.valid_beam=0 train.best_by=loss")
    manyheads("train", project, *settings, "run_dir=one", "train.steps=2")
    start = tensors(Path("start"))
    for name, text in {"split": "tensor=2 pipeline=2", "zero": "data=2 zero=3"}.items():
        manyheads("train", project, *settings, f"run_dir={name}", *layout(text))
    shutil.rmtree("start")  # a run that has begun no longer needs it
    manyheads("train", project, *settings, "run_dir=one", "train.validate_every=4")
    for run in map(Path, ("split", "zero")):
        assert_follows(Path("one"), run)
        for name, values in tensors(checkpoints(run)[-1]).items():
            is_frozen = name.startswith(("encoder", "positions.source", "decoder.1.feed_forward", "embeddings.shared"))
            old_rows = values[: len(start[name])]  # the embeddings have gained the characters that T5 lacks
            assert np.array_equal(old_rows, start[name]) == is_frozen, name
    assert metric(Path("one"), "valid/loss")[4] < metric(Path("one"), "valid/loss")[2]
    assert json.loads(Path("data/valid.json").read_text())["rows"][0][0].startswith("The dog: ")
    kept, given = (
        Translator("one", **prefix).score([(text, "Hund")])
        for text, prefix in [("cat", {}), ("dog: cat", {"prefix": "The"})]
    )
    assert kept == given
    assert "no parameter is named encoders" in refused("train", project, "train.init_from=one", "train.freeze=encoders")


def edit_config(**changes):
    path = Path("t5/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: edit_config(model_type="mamba"), "t5 has model_type=mamba"),
        (lambda: edit_config(relative_attention_num_buckets=64), "relative_attention_num_buckets=64"),
        (lambda: edit_config(d_ff=20), "sizes that config.json gives"),
        (lambda: edit_config(num_layers=3), "has no tensor encoder.block.2"),
        (lambda: Path("t5/model.safetensors").unlink(), "has no weights"),
        (
            lambda: torch.save({"a": Path()}, Path("t5/model.safetensors").rename("t5/pytorch_model.bin")),
            "more than tensors",
        ),
        (lambda: Path("t5/model.safetensors").write_bytes(b"cut"), "is damaged"),
        (lambda: Path("t5/spiece.model").unlink(), "neither spiece.model"),
    ],
)
def test_what_cannot_be_imported_is_named_and_leaves_nothing(t5, spoil, message):
    shutil.copytree(t5 / "original", "t5")
    spoil()
    assert message in refused("import", "t5", "--output", "model")
    assert list(Path().iterdir()) == [Path("t5")]
    assert "is there already" in refused("import", "t5", "--output", "t5")


def test_a_users_family_imports_and_exports(t5):
    shutil.copytree(t5 / "gated", "theirs")
    config = json.loads(Path("theirs/config.json").read_text())
    Path("theirs/config.json").write_text(json.dumps(config | {"model_type": "my_t5"}))
    assert "only t5 or mt5" in refused("import", "theirs", "--output=model")
    family = "--family=support.plugins:RenamedT5"
    manyheads("import", "theirs", "--output=model", family)
    assert "translations are ours" in manyheads("export", "model", "--format=huggingface", "--output=out", family).out
    assert json.loads(Path("out/config.json").read_text())["made_by"] == "my family"


ADDED = {"<ORG>": 250, "{": 251, "}": 252, "og": 253}
WITH_ADDED = ["The <ORG> sees {the}cat", "The <extra_id_0> sees<extra_id_99>the cat <extra_id_1>", "<ORG><ORG> dogs"]


@pytest.mark.parametrize("place", ["added_tokens.json", "tokenizer_config.json", "tokenizer.json"])
def test_added_tokens_and_sentinels_are_cut_as_in_transformers(t5, place):
    theirs = T5Tokenizer.from_pretrained(t5 / "original")
    new = {token: id_ for token, id_ in ADDED.items() if token not in theirs.get_vocab()}
    theirs.add_tokens(list(new))
    assert theirs.convert_tokens_to_ids(list(new)) == list(new.values())
    shutil.copytree(t5 / "original", "t5")
    if place == "tokenizer.json":
        theirs.backend_tokenizer.save("t5/tokenizer.json")
    else:
        listed = {"added_tokens_decoder": {id_: {"content": token} for token, id_ in new.items()}}
        Path("t5", place).write_text(json.dumps(new if place == "added_tokens.json" else listed))
    manyheads("import", "t5", "--output=model")
    ours = HuggingFace(Path("model/tokenizer.model"))
    encoded = ours.encode(WITH_ADDED)
    assert [ours.pieces(ids) for ids in encoded] == [theirs.tokenize(text) for text in WITH_ADDED]
    if place == "added_tokens.json":
        assert "added token" not in manyheads("export", "model", "--format=huggingface", "--output=out").out
        assert AutoTokenizer.from_pretrained("out")(WITH_ADDED).input_ids == theirs(WITH_ADDED).input_ids
        assert "added tokens, such as" in manyheads("export", "model", "--format=ctranslate2", "--output=ct2").out


def test_a_new_tag_becomes_one_piece_of_a_fine_tuned_model_on_any_layout(t5, project):
    manyheads("import", t5 / "gated", "--output=start")
    settings = layout("train.init_from=start data.train.0.tag=<2de> data.valid.tag=<2de> train.steps=2")
    settings += layout("data.test.held-out.tag=<2de> data.add_characters=false train.valid_beam=0 optimizer.lr=1e-9")
    manyheads("train", project, *settings, "run_dir=one")
    manyheads("train", project, *settings, "run_dir=split", *layout("tensor=2 data=2"))
    assert_follows(Path("split"), Path("one"))
    old, new = (HuggingFace(Path(folder, "tokenizer.model")) for folder in ("start", "data"))
    assert new.encode(["<2de> The dog"]) == [[len(old), *old.encode(["The dog"])[0]]]
    before = tensors(Path("start"))
    after = tensors(checkpoints(Path("split"))[-1])
    for name in ("embeddings.shared.weight", "embeddings.output.weight"):
        np.testing.assert_allclose(after[name][:-1], before[name], atol=1e-6)
        np.testing.assert_allclose(after[name][-1], before[name][old.encode(["<2de>"])[0]].mean(0), atol=0.1)
    shutil.rmtree("data")
    assert "Resuming from step 2" in manyheads("train", project, *settings, "run_dir=one", "train.steps=3").err


def test_freezing_goes_by_the_trained_model_and_leaves_a_new_head_to_learn(t5):
    manyheads("import", t5 / "gated", "--output=start")
    config = (
        write_task("task", "classification"),
        "train.init_from=start",
        "train.steps=2",
        "train.checkpoint_every=1",
    )
    assert "no parameter is named decoder" in refused("train", *config, "train.freeze=decoder")
    everything = ("train.freeze=[embeddings,encoder,embeddings.labels]", "train.always_learn=[]")
    assert "nothing to train" in refused("train", *config, *everything)
    manyheads("train", *config, "train.freeze=[embeddings,encoder]")
    first, second = map(tensors, checkpoints(Path("runs/small")))
    assert [name for name in first if not np.array_equal(first[name], second[name])] == ["embeddings.labels.weight"]
