"""Experts, sequence parallelism, interleaving and hybrid sharding against one process, on real ranks with dropout."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch.distributed as dist
from support.harness import (
    Command,
    assert_follows,
    assert_weights_are_close,
    at_step,
    checkpoints,
    layout,
    manyheads,
    metric,
    refused,
    wait_until,
)
from support.layouts import (
    ACCUMULATING,
    FEW_TOKENS,
    assert_copies_are_identical,
    assert_translates_alike,
    note_fragments,
)

from manyheads.config.loading import load_config
from manyheads.errors import UserError
from manyheads.parallel.deepspeed import settings
from manyheads.parallel.deepspeed.library import deepspeed
from manyheads.ranks.layout import choose_layout
from manyheads.workflow.verify import TOLERANCES

RUN = Path("runs/small")
SWITCH = "model.experts=4"
RICH = (
    "model.experts=4 model.experts_per_token=2 model.expert_every=1 model.shared_experts=1 model.expert_dropout=0.2 "
    "model.kv_heads=2 model.norm=pre model.activation=swiglu model.positions=relative"
)
USERS = "model.attention=examples.gated_attention:GatedAttention model.norm_type=rms"
MODELS = {"switch": SWITCH, "rich": RICH, "users": USERS}

LAYOUTS = [
    ("switch", "fp32", f"data=2 expert=2 {ACCUMULATING}"),
    ("switch", "fp32", "data=4 expert=2 zero=2 offload=true train.micro_batch_tokens=32"),
    ("switch", "fp32", "tensor=2 pipeline=2 virtual_stages=2 train.micro_batch_tokens=50"),
    ("switch", "fp32", "data=4 zero=3 shard_group=2 offload=true"),
    ("rich", "fp32", "tensor=2 sequence=true activation_checkpointing=true"),
    ("rich", "fp32", "data=8 expert=2 zero=3 shard_group=4"),
    ("rich", "fp32", f"tensor=2 pipeline=2 data=2 expert=2 sequence=true virtual_stages=2 {ACCUMULATING}"),
    ("users", "fp32", "tensor=2 sequence=true data=2 zero=3"),
    ("rich", "bf16", "tensor=2 pipeline=2 sequence=true virtual_stages=2"),
    ("switch", "bf16", "tensor=2 data=2 expert=2 sequence=true zero=3"),
    ("switch", "fp16", "pipeline=2 virtual_stages=2 data=2 expert=2"),
]


@pytest.mark.parametrize(("model", "precision", "text"), LAYOUTS)
def test_a_layout_follows_one_process(small, unbroken, monkeypatch, model, precision, text):
    if LAYOUTS.index((model, precision, text)) % 2:
        monkeypatch.setenv("MANYHEADS_BACKEND", "generic")
    same = layout(f"{MODELS[model]} train.steps=4 train.precision={precision} train.samples=1")
    if precision != "fp32" or "shard_group" in text:  # the next test has whole translations with shard groups
        same += (FEW_TOKENS,)
    expected = unbroken(*same)
    monkeypatch.setattr(settings, "FEWEST_IN_A_BUCKET", 1)
    manyheads("train", small, *same, *layout(text), before=at_step(note_fragments))
    assert_follows(RUN, expected, *TOLERANCES[precision])
    assert_copies_are_identical(layout(text) + (("tensor",) if "shard_group" in text else ()))
    if precision == "fp32":
        assert_translates_alike(RUN, expected)
        for tag in ("most_load", "least_load", "entropy") if model != "users" else ():
            found, wanted = (metric(run, f"experts/{tag}/decoder.01") for run in (RUN, expected))
            assert len(found) == 4 and found == pytest.approx(wanted, rel=1e-4)
        assert_weights_are_close(RUN, expected)


def test_a_run_killed_on_one_layout_ends_the_same_on_another(small, unbroken):
    def kill(trainer, step):
        if step.number == 4:
            wait_until(lambda: checkpoints(RUN))
            os.killpg(0, signal.SIGKILL)

    same = layout(f"{RICH} train.steps=4 train.precision=fp32 train.samples=1")
    first = layout("tensor=2 sequence=true pipeline=2 virtual_stages=2 train.checkpoint_every=2")
    assert Command("train", small, *same, *first, before=at_step(kill)).finish().code == -signal.SIGKILL
    log = manyheads("train", small, *same, *layout("data=4 expert=2 zero=3 shard_group=2")).err
    assert "Resuming from step 2" in log
    assert_follows(RUN, unbroken(*same))
    assert_weights_are_close(RUN, unbroken(*same))
    assert_translates_alike(RUN, unbroken(*same))


def test_a_memory_budget_recomputes_some_layers_and_changes_nothing(small, unbroken):
    same = layout(f"{SWITCH} train.steps=4 train.precision=fp32 train.samples=1")
    log = manyheads("train", small, *same, "parallel.activation_gib=0.0009").err
    assert 0 < len(json.loads(re.search(r"Recomputing the layers (\[.*])", log)[1])) < 4
    assert_follows(RUN, unbroken(*same), 1e-6, 1e-6)


def test_fp8_is_near_bf16_and_follows_one_process_when_split(small, unbroken):
    plain = layout(f"train.steps=4 train.precision=bf16 {FEW_TOKENS}")
    expected = unbroken(*plain, "train.fp8=true")
    assert metric(expected, "train/loss") != metric(unbroken(*plain), "train/loss")
    assert_follows(expected, unbroken(*plain), *TOLERANCES["bf16"])
    manyheads("train", small, *plain, *layout("train.fp8=true tensor=2 sequence=true"))
    assert_follows(RUN, expected, *TOLERANCES["bf16"])


@pytest.mark.parametrize("each", [1, 2])
def test_a_dense_model_is_the_start_of_one_with_experts_which_then_averages_and_translates(small, trained, each):
    start = [f"train.init_from={trained}", "data.dir=data", "train.steps=1", "optimizer.lr=1e-9", "train.valid_beam=0"]
    manyheads("train", small, *start, "run_dir=dense")
    experts = f"model.experts=4 model.experts_per_token={each} model.shared_experts=1 model.expert_every=1"
    manyheads("run", small, *start, *experts.split())
    assert metric(RUN, "valid/loss") == pytest.approx(
        metric(Path("dense"), "valid/loss"), rel=0.03 if each == 1 else 1e-5
    )
    arguments = ("translate", RUN, "--input", small.with_name("test.en"), "--precision=fp32", "--as-is")
    assert manyheads(*arguments, "--tensor=2").out == (RUN / "translations/held-out.txt").read_text()
    assert "model.experts=4" in refused("export", RUN, "--format=ctranslate2", "--output=exported")


def test_validation_under_zero_3_gathers_each_weight_once(small):
    def count_gathers():
        from manyheads.training.validation import Validator

        gather = dist.all_gather_into_tensor
        validate = Validator.validate
        sizes = []

        def counting(validator, step):
            backend = deepspeed.comm.comm.cdb
            backend.all_gather_function = lambda output_tensor, **options: (
                sizes.append(output_tensor.numel()) or gather(output_tensor, **options)
            )
            result = validate(validator, step)
            print(sum(sizes) / validator._trainer.description.parameter_count(), flush=True)
            return result

        Validator.validate = counting

    out = manyheads("train", small, *layout("data=2 zero=3 train.steps=2 train.samples=1"), before=count_gathers).out
    assert [float(times) for times in out.split()] == [pytest.approx(1, abs=0.01)] * 2


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("data=2 expert=2", "parallel.expert=2 needs model.experts"),
        ("model.experts=6 data=2 expert=2 tensor=2", "does not divide model.experts=6"),
        ("model.experts=4 data=3 expert=2", "does not divide the 3 data ranks"),
        ("data=4 shard_group=2", "needs parallel.zero=3"),
        ("data=3 zero=3 shard_group=2", "parallel.shard_group=2 does not divide"),
        ("virtual_stages=2", "needs a pipeline"),
        ("pipeline=2 virtual_stages=3", "more than the model's 5 layers"),
        ("model.kv_heads=1 tensor=2", "does not divide model.kv_heads=1"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_one_that_can(small, text, reason):
    with pytest.raises(UserError, match=re.escape(reason)) as refusal:
        choose_layout(load_config(small, layout(text)), None)
    choose_layout(load_config(small, [*layout(text), *str(refusal.value).splitlines()[1].split()]), None)
