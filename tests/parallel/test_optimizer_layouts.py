"""Optimizers and moving averages in whole runs: on any layout, and across a resume."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.harness import (
    assert_follows,
    assert_same_state,
    assert_weights_are_close,
    at_step,
    checkpoints,
    layout,
    manyheads,
    metric,
    tensors,
)
from support.layouts import ACCUMULATING, FEW_TOKENS, assert_copies_are_identical, note_fragments
from support.projects import write_project

from manyheads.config.loading import load_config
from manyheads.parallel.deepspeed import settings
from manyheads.planner.forecast import forecast
from manyheads.workflow.verify import TOLERANCES

RUN = Path("runs/small")
METHODS = {
    "muon": "optimizer.name=muon optimizer.ema_decay=0.8 train.loss=r_drop data.both_directions=0.2",
    "adafactor": "optimizer.name=adafactor model.experts=4 model.positions=relative optimizer.base_width=16",
    "schedule_free": "optimizer.name=schedule_free optimizer.groups.0.parts=encoder optimizer.groups.0.lr_scale=0.5",
}
LAYOUTS = [
    ("muon", "fp32", f"tensor=2 pipeline=2 data=2 {ACCUMULATING}"),
    ("muon", "fp32", "data=3 zero=2 offload=true"),
    ("muon", "bf16", "tensor=2 data=2 zero=3"),
    ("adafactor", "fp32", "tensor=2 pipeline=2"),
    ("adafactor", "fp32", "data=4 expert=2 zero=2"),
    ("adafactor", "fp32", "data=4 zero=3 shard_group=2 offload=true"),
    ("schedule_free", "fp32", "tensor=2 pipeline=2"),
    ("schedule_free", "fp32", "data=2 zero=2"),
    ("schedule_free", "fp16", "data=2 zero=3"),
]


def settings_of(method, precision="fp32"):
    return layout(f"{METHODS[method]} train.steps=4 train.precision={precision} {FEW_TOKENS}")


@pytest.mark.parametrize(("method", "precision", "text"), LAYOUTS)
def test_a_layout_follows_one_process(small, unbroken, monkeypatch, method, precision, text):
    expected = unbroken(*(same := settings_of(method, precision)))
    monkeypatch.setattr(settings, "FEWEST_IN_A_BUCKET", 1)
    manyheads("train", small, *same, *layout(text), before=at_step(note_fragments))
    assert_follows(RUN, expected, *TOLERANCES[precision])
    assert_copies_are_identical(layout(text))
    if precision == "fp32":
        assert_weights_are_close(RUN, expected)
        found, wanted = (tensors(checkpoints(run)[-1], "optimizer") for run in (RUN, expected))
        assert found.keys() == wanted.keys()
        assert all(np.linalg.norm(found[name] - wanted[name]) <= 1e-2 * np.linalg.norm(wanted[name]) for name in found)


def test_the_settings_of_the_large_sizes_train_on_a_layout_and_are_exported():
    shrunk = write_project(Path.cwd())
    shrunk.write_text(f"extends: 750m\n{shrunk.read_text()}")
    same = layout(f"data.vocab_size=400 optimizer.warmup_steps=2 train.steps=4 {FEW_TOKENS}")
    for run, text in {"one": "", "split": "tensor=2 pipeline=2"}.items():
        manyheads("train", shrunk, *same, f"run_dir={run}", *layout(text))
    assert load_config("split/config.yaml").optimizer.name == "muon"
    assert_follows(Path("split"), Path("one"), *TOLERANCES["fp32"])
    assert_weights_are_close(Path("split"), Path("one"))
    for target in ("huggingface", "ctranslate2"):
        said = manyheads("export", "split", "--format", target, "--output", target).out
        assert "greedy translations are ours" in said


@pytest.mark.parametrize("method", METHODS)
def test_a_run_resumes_bit_for_bit_and_goes_on_as_well_on_another_layout(small, unbroken, method):
    expected = unbroken(*(same := settings_of(method)))
    for run, text in {RUN: "", Path("moved"): "data=2 zero=3"}.items():
        manyheads("train", small, *same, f"run_dir={run}", "train.steps=2")
        manyheads("train", small, *same, f"run_dir={run}", *layout(text))
        assert_weights_are_close(run, expected)
    assert_same_state(RUN, expected)
    stored = sum(
        each.nbytes for kind in ("weights", "optimizer") for each in tensors(checkpoints(RUN)[-1], kind).values()
    )
    assert forecast(load_config(small, same))["checkpoint_bytes"] == stored


def test_the_moving_average_is_what_is_saved_validated_and_scored(small, unbroken):
    same = layout("train.steps=3 train.checkpoint_every=1 train.validate_every=1 train.valid_beam=0")
    plain = unbroken(*same)
    manyheads("train", small, *same, "optimizer.ema_decay=0.5")
    assert metric(RUN, "train/loss") == metric(plain, "train/loss")
    first, second, third = map(tensors, checkpoints(plain))
    for name, values in tensors(checkpoints(RUN)[-1]).items():
        np.testing.assert_allclose(values, (first[name] + 2 * second[name] + 4 * third[name]) / 7, 1e-5, 1e-7)
    again = [f"train.init_from={RUN}", "run_dir=again", "train.steps=1", "optimizer.lr=1e-12", "data.dir=data"]
    manyheads("train", small, *same, *again)
    assert metric(RUN, "valid/loss")[3] == pytest.approx(metric(Path("again"), "valid/loss")[1], rel=1e-6)
    assert metric(RUN, "valid/loss")[3] != pytest.approx(metric(plain, "valid/loss")[3], rel=1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_with_a_base_width_a_step_lowers_the_loss_as_much_at_any_width(small, optimizer):
    """Without the scaling, the change grows with the width."""

    def change(width, *more):
        def measure(trainer, step):
            if step.number in (1, 4):
                trainer.probe = getattr(trainer, "probe", step.batches[0])
                with trainer.inference() as inference:
                    torch.save(inference.label_log_probabilities(trainer.probe), f"{step.number}.pt")

        sizes = f"model.d_model={width} model.d_ff={2 * width} model.heads={width // 32} model.norm=pre model.dropout=0"
        text = f"optimizer.name={optimizer} optimizer.warmup_steps=0 optimizer.lr=1e-4 train.steps=4"
        run = f"run_dir={width}-{len(more)}"
        manyheads(
            "train", small, run, *layout(f"{sizes} {text} train.validate_every=0"), *more, before=at_step(measure)
        )
        return (torch.load("4.pt") - torch.load("1.pt")).mean()

    scaled, plain = (change(256, *more) / change(64, *more) for more in (["optimizer.base_width=32"], []))
    assert 1 / 1.5 < scaled < 1.5 < plain
