"""By default a line is translated whole, and alike in any batch."""

from pathlib import Path

import pytest
import torch
from support.harness import (
    layout,
    manyheads,
    pairs_in,
)
from support.toy import write_random_model

from manyheads import Translator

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
