"""The efficient attentions and reversible layers, as whole runs on split layouts."""

from pathlib import Path

import pytest
from support.harness import (
    Command,
    assert_same_state,
    layout,
    manyheads,
    pairs_in,
    refused,
    term_at,
)

from manyheads import Translator

SHORT = layout("train.steps=4 model.norm=pre train.valid_beam=2 decode.max_tokens=4")


@pytest.mark.parametrize(
    ("variant", "split"),
    [
        ("model.attention=linformer model.layer_drop=0.4", "tensor=2 data=2 zero=3"),
        ("model.attention=performer model.layer_drop=0.4", "tensor=2 sequence=true pipeline=2"),
        ("model.attention=reformer model.reversible=true", "tensor=2 sequence=true pipeline=2 cuts=[1]"),
        ("model.reversible=true model.experts=2", "data=2 zero=3"),
        ("model.reversible=true model.positions=relative model.layer_drop=0.4", "pipeline=2 cuts=[3]"),
    ],
)
def test_a_variant_passes_verify(small, variant, split):
    assert "matches one process" in manyheads("verify", small, *SHORT, *layout(f"{variant} {split}")).out


@pytest.mark.parametrize("name", ["linformer", "performer", "reformer"])
def test_an_attention_resumes_exactly_and_its_model_translates(small, name):
    command = ("train", small, *SHORT, f"model.attention={name}", f"model.reversible={name == 'reformer'}")
    manyheads(*command, "run_dir=whole")
    assert Command(*command, "run_dir=broken", before=term_at(2)).finish().code
    manyheads(*command, "run_dir=broken")
    assert_same_state(Path("broken"), Path("whole"))
    model = Translator("whole", precision="fp32")
    sources = [source for source, _ in pairs_in(small.parent / "valid")]
    assert model.translate(sources) == model.translate(sources, batch_size=1)
    assert f"model.attention={name}" in refused("export", "whole", "--format=huggingface", "--output=out")
