"""The context split, zero bubble, ZeRO 2 in a pipeline and offloaded activations, against one process with dropout."""

import json
import os
import signal
from pathlib import Path

import pytest
from support.harness import (
    Command,
    assert_follows,
    assert_weights_are_close,
    at_step,
    layout,
    manyheads,
    metric,
    saved_steps,
    wait_until,
)
from support.layouts import ACCUMULATING, FEW_TOKENS

from manyheads.parallel.deepspeed import settings
from manyheads.workflow.verify import TOLERANCES

RUN = Path("runs/small")
FOUR_PASSES = "train.micro_batch_tokens=50"
MODELS = {
    "plain": "",
    "rich": (
        "model.experts=4 model.experts_per_token=2 model.expert_every=1 model.shared_experts=1 model.kv_heads=2 "
        "model.expert_dropout=0.2 model.norm=pre model.activation=swiglu model.positions=relative"
    ),
    "users": "model.attention=examples.gated_attention:GatedAttention model.positions=rotary train.loss=r_drop",
    "reversible": "model.reversible=true model.norm=pre model.attention=performer model.positions=rotary",
    "prompted": "model.encoder_layers=0 model.max_positions=512 model.positions=rotary model.window=3 model.kv_heads=1",
}
LAYOUTS = [
    ("plain", "fp32", "context=2"),
    ("rich", "fp32", "context=4 expert=2 zero=3 activation_offload=true"),
    ("rich", "fp32", f"tensor=2 sequence=true context=2 pipeline=2 zero_bubble=true zero=2 {FOUR_PASSES}"),
    ("plain", "fp32", f"context=2 data=2 zero=3 shard_group=2 activation_checkpointing=true {ACCUMULATING}"),
    ("users", "fp32", "tensor=2 sequence=true context=2"),
    ("reversible", "fp32", "context=2 pipeline=2 zero_bubble=true"),
    ("prompted", "fp32", f"context=4 {FOUR_PASSES}"),
    (
        "plain",
        "fp32",
        f"pipeline=3 zero_bubble=true activation_checkpointing=true activation_offload=true {FOUR_PASSES}",
    ),
    ("plain", "fp32", f"pipeline=2 data=2 zero=2 offload=true {ACCUMULATING}"),
    ("rich", "fp32", "pipeline=2 virtual_stages=2 zero_bubble=true data=2 expert=2 zero=2 train.micro_batch_tokens=32"),
    ("plain", "bf16", f"context=2 pipeline=2 data=2 zero=2 zero_bubble=true activation_offload=true {ACCUMULATING}"),
    ("plain", "fp16", f"context=2 pipeline=2 virtual_stages=2 zero=2 {FOUR_PASSES}"),
]


@pytest.mark.parametrize(("model", "precision", "text"), LAYOUTS)
def test_a_layout_follows_one_process(small, unbroken, monkeypatch, model, precision, text):
    if LAYOUTS.index((model, precision, text)) % 2:
        monkeypatch.setenv("MANYHEADS_BACKEND", "generic")
    same = layout(f"{MODELS[model]} train.steps=3 train.precision={precision} train.samples=0 {FEW_TOKENS}")
    same += ("data.dir=data",) if model == "prompted" else ()
    expected = unbroken(*same)
    monkeypatch.setattr(settings, "FEWEST_IN_A_BUCKET", 1)
    manyheads("train", small, *same, *layout(text))
    assert_follows(RUN, expected, *TOLERANCES[precision])
    if precision == "fp32":
        assert_weights_are_close(RUN, expected)
        for tag in ("valid/loss", "train/accuracy", "train/perplexity"):
            assert metric(RUN, tag) == pytest.approx(metric(expected, tag), rel=1e-4)


@pytest.mark.parametrize("task", ["language_modeling", "question_answering", "parsing"])
def test_other_tasks_follow_one_process_under_a_context_split(prepared_task, task):
    same = layout("train.steps=2 train.samples=0 decode.max_extra_tokens=2")
    same += ("model.word_positions=true",) if task == "parsing" else ()
    manyheads("train", prepared_task(task), *same, "run_dir=alone")
    manyheads("train", prepared_task(task), *same, "parallel.context=2")
    assert_follows(RUN, Path("alone"))


def test_a_run_that_is_killed_on_one_of_them_ends_the_same_on_another(small, unbroken):
    def die(trainer, step):
        if step.number == 8:
            wait_until(lambda: saved_steps(RUN))
            os.kill(os.getpid(), signal.SIGKILL)

    first = layout(f"context=2 pipeline=2 zero_bubble=true zero=2 {FOUR_PASSES}")
    assert Command("train", small, *first, before=at_step(die)).finish().code
    assert 0 < saved_steps(RUN)[-1] < 8
    manyheads("train", small, *layout("context=2 zero=3 activation_offload=true"))
    assert_follows(RUN, unbroken())
    assert_weights_are_close(RUN, unbroken())


def test_zero_bubble_sends_a_gradient_on_before_it_makes_those_of_the_weights(small):
    def note_events(trainer, step):
        if trainer.grid.pipeline.rank == 0:
            return
        matrix = trainer.model.decoder["1"].feed_forward.up
        exchange = trainer.grid.pipeline.exchange
        add, send = matrix._add_gradient, exchange.begin_send
        matrix._add_gradient = lambda *arguments: (print("W", flush=True), add(*arguments))
        exchange.begin_send = lambda *arguments: (print("S", flush=True), send(*arguments))[1]

    text = "pipeline=2 cuts=[3] zero_bubble=true train.steps=1 train.validate_every=0 train.micro_batch_tokens=60"
    out = manyheads("train", small, *layout(text), before=at_step(note_events)).out
    assert "".join(out.split()) == "SSWSWSWW"


def test_zero_2_in_a_pipeline_never_holds_all_of_a_stages_gradients(small, monkeypatch):
    def note_peak(trainer, step):
        buckets = trainer.engine.reducer.buckets
        held = []

        def note(_):
            held.append(sum(len(bucket._gradients) for bucket in buckets if bucket._gradients is not None))
            share = max(held) / sum(len(bucket._weights) for bucket in buckets)
            Path(f"{trainer.config.parallel.zero}-{trainer.grid.world.rank}.json").write_text(json.dumps(share))

        for parameter in trainer.model.parameters():
            parameter.register_post_accumulate_grad_hook(note)

    monkeypatch.setattr(settings, "FEWEST_IN_A_BUCKET", 1)
    monkeypatch.setattr(settings, "_MOST_IN_A_BUCKET", 1)
    for zero in (1, 2):
        text = f"pipeline=2 data=2 zero={zero} train.steps=1 train.validate_every=0 {ACCUMULATING}"
        manyheads("train", small, *layout(text), f"run_dir=zero-{zero}", before=at_step(note_peak))
    assert json.loads(Path("1-0.json").read_text()) == 1
    assert json.loads(Path("2-0.json").read_text()) < 0.6
