"""`merge` and `adapt`."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.harness import manyheads, metric, refused, tensors, write_pairs
from support.language_models import EN_DE, tuning, write_rows

from manyheads.data.corpora.synthetic import synthetic_corpus


def write_a_blank():
    write_pairs(Path("blank"), [("", "Ein Hund."), ("A dog.", "Ein Hund.")])


@pytest.fixture
def corpus(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", [{"en": en, "de": de} for en, de in synthetic_corpus()["train"][:60]])


def test_a_merge_is_the_weighted_mean_with_adapters_added_in(language_model, corpus):
    theirs, ours = language_model("llama")
    manyheads("train", *tuning(ours, corpus, *EN_DE, "train.lora.rank=2", "optimizer.lr=0.01"))
    manyheads("merge", "run", ours, "--weight", 3, "--weight", 1, "--output", "merged")
    for name in ("run", "merged"):
        assert (
            "greedy translations are ours"
            in manyheads("export", name, "--format", "huggingface", "--output", f"{name}-export").out
        )
    tuned, merged, base = (
        load_file(Path(each, "model.safetensors")) for each in ("run-export", "merged-export", theirs)
    )
    assert any(not np.allclose(tuned[name], base[name]) for name in base)
    for name, values in base.items():
        np.testing.assert_allclose(merged[name], 0.75 * tuned[name] + 0.25 * values, atol=1e-6)


def test_models_that_share_no_start_are_not_merged(unbroken, language_model):
    one, other = unbroken(), unbroken("seed=2", "train.steps=2")
    assert "were not tuned from one model" in refused("merge", one, other, "--output", "merged")
    assert "other tokenizers" in refused("merge", one, language_model("llama")[1], "--output", "merged")
    assert "once for each" in refused("merge", one, one, "--weight", 1, "--output", "merged")
    assert not Path("merged").exists()


@pytest.mark.parametrize(("family", "kinds"), [("qwen3", ["huggingface", "ctranslate2"]), ("gemma2", ["huggingface"])])
def test_both_stacks_start_from_the_language_model_and_learn_to_translate(language_model, corpus, family, kinds):
    _, ours = language_model(family)
    manyheads("adapt", ours, "--decoder-layers", 2, "--output", "adapted")
    old = tensors(ours)
    new = tensors(Path("adapted"))
    for name, origin in {"encoder.1": "decoder.1", "decoder.0": "decoder.0", "decoder.1": "decoder.2"}.items():
        for part in ("self_attention.qkv", "feed_forward.down", "norms.feed_forward"):
            np.testing.assert_equal(new[f"{name}.{part}.weight"], old[f"{origin}.{part}.weight"])
    np.testing.assert_equal(new["decoder.1.cross_attention.out.weight"], old["decoder.2.self_attention.out.weight"])
    manyheads("train", *tuning("adapted", corpus, *EN_DE, "optimizer.lr=0.01"))
    assert metric(Path("run"), "train/loss")[4] < metric(Path("run"), "train/loss")[1]
    scores = manyheads("rescore", "run", "--source", "blank.en", "--target", "blank.de", before=write_a_blank).out
    assert np.isfinite(np.loadtxt(scores.splitlines())).all()
    for kind in kinds:
        assert "greedy translations are ours" in manyheads("export", "run", "--format", kind, "--output", kind).out
    assert Path("huggingface/modeling_manyheads.py").exists() == (family != "gemma2")
    assert "not a decoder alone" in refused("adapt", "adapted", "--output", "again")
    assert "more than the model's 3" in refused("adapt", ours, "--decoder-layers", 4, "--output", "again")
