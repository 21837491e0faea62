"""One config is one run: every layout against one process, on real ranks, with dropout on."""

import json
from functools import partial
from pathlib import Path

import pytest
from support.harness import (
    Command,
    assert_follows,
    assert_same_state,
    assert_weights_are_close,
    at_step,
    checkpoints,
    layout,
    manyheads,
    metric,
    refused,
    tensors,
    term_at,
)
from support.layouts import (
    FEW_TOKENS,
    GENERIC_LAYOUTS,
    LAYOUTS,
    assert_copies_are_identical,
    assert_translates_alike,
    note_fragments,
)

from manyheads.checkpoint.progress import Progress
from manyheads.parallel.deepspeed import settings, zero3
from manyheads.ranks import local_ranks
from manyheads.workflow import stages
from manyheads.workflow.verify import TOLERANCES

RUN = Path("runs/small")


def pytest_generate_tests(metafunc):
    """On the CPU's own backend, the other tasks run every layout between them, so translation takes a few."""
    shares = {
        test_a_layout_follows_one_process: [LAYOUTS[place] for place in (2, 6, 10, 14, 22)],
        test_a_layout_follows_one_process_on_the_generic_backend: GENERIC_LAYOUTS,
    }
    if metafunc.function in shares:
        cases = LAYOUTS if metafunc.config.getoption("--every-layout") else shares[metafunc.function]
        metafunc.parametrize(("precision", "text"), cases)


def test_a_layout_follows_one_process(small, unbroken, precision, text):
    same = ("train.steps=6", f"train.precision={precision}")
    manyheads("train", small, *same, *layout(text), before=at_step(note_fragments))
    assert_follows(RUN, unbroken(*same), *TOLERANCES[precision])
    assert_copies_are_identical(layout(text))
    if precision == "fp32":
        assert_translates_alike(RUN, unbroken(*same))
        assert_weights_are_close(RUN, unbroken(*same))


def test_a_layout_follows_one_process_on_the_generic_backend(small, unbroken, monkeypatch, precision, text):
    """With torch.distributed's collectives and the hashed masks, as on a GPU, and many buckets."""
    monkeypatch.setenv("MANYHEADS_BACKEND", "generic")
    same = layout(f"train.precision={precision} train.steps=3 train.valid_beam=0 train.best_by=loss")
    expected = unbroken(*same)
    monkeypatch.setattr(settings, "FEWEST_IN_A_BUCKET", 1)
    manyheads("train", small, *same, *layout(text), before=at_step(note_fragments))
    assert_follows(RUN, expected, *TOLERANCES[precision])
    assert_copies_are_identical(layout(text))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sixteen_bits_follow_fp32(unbroken, precision):
    assert_follows(unbroken(f"train.precision={precision}"), unbroken(), *TOLERANCES[precision])


def test_the_models_options_work_when_split(small, unbroken):
    options = layout("model.norm=pre model.positions=learned model.tie_embeddings=false model.d_k=4 train.steps=3")
    options += (FEW_TOKENS,)
    manyheads("train", small, *options, *layout("tensor=2 pipeline=3 cuts=[2,4]"))
    assert_follows(RUN, unbroken(*options))


LARGE = "model.norm=pre model.norm_type=rms model.qk_norm=true model.activation=swiglu train.z_loss=0.01"


@pytest.mark.parametrize(
    ("positions", "text"),
    [
        ("relative", "tensor=2 pipeline=4 cuts=[1,2,3]"),
        ("relative", "data=2 zero=3"),
        ("rotary", "pipeline=2 cuts=[1]"),
        ("rotary", "tensor=2 data=2 zero=3 activation_checkpointing=true"),
    ],
)
def test_the_large_models_options_work_when_split(small, unbroken, positions, text):
    options = layout(f"{LARGE} model.positions={positions} model.init=depth_scaled train.steps=3 {FEW_TOKENS}")
    manyheads("train", small, *options, *layout(text), before=at_step(note_fragments))
    assert_follows(RUN, unbroken(*options))
    assert_copies_are_identical(layout(text))


@pytest.mark.parametrize(
    ("precision", "split"),
    [("fp32", "tensor=2 pipeline=2 data=2"), ("bf16", "pipeline=2 data=2"), ("fp16", "tensor=2")],
)
def test_a_run_moves_from_a_split_model_to_one_rank_and_then_to_zero_3(small, unbroken, precision, split):
    same = () if precision == "fp32" else (f"train.precision={precision}",)
    manyheads("train", small, *same, *layout(f"{split} train.steps=2 train.validate_every=0"))
    manyheads("train", small, *same, *layout("train.validate_every=0 train.steps=18 train.micro_batch_tokens=200"))
    manyheads("train", small, *same, *layout("data=2 zero=3"))
    assert_follows(RUN, unbroken(*same), *TOLERANCES[precision])
    found, expected = (Progress.of(checkpoints(run)[-1]) for run in (RUN, unbroken(*same)))
    assert (found.position, found.adam_steps, found.loss_scale) == (
        expected.position,
        expected.adam_steps,
        expected.loss_scale,
    )


@pytest.mark.parametrize("text", ["pipeline=2 data=2 train.precision=bf16", "data=2 zero=3 train.precision=fp16"])
def test_sixteen_bit_runs_resume_bit_for_bit(small, unbroken, text):
    overrides = layout(f"{text} train.steps=4 train.validate_every=0")
    assert Command("train", small, *overrides, before=term_at(2)).finish().code == 143
    manyheads("train", small, *overrides)
    assert_same_state(RUN, unbroken(*overrides))


def test_validation_under_zero_3_counts_each_sentence_once_with_uneven_shares(small, trained):
    start = [f"train.init_from={trained}", "data.dir=data", "model.norm=pre", "model.max_positions=256"]
    start += ["train.steps=2", "optimizer.lr=0.0001", "train.valid_beam=2", "decode.batch_size=2"]
    manyheads("train", small, *start, "run_dir=one")
    never_whole = partial(setattr, zero3, "GATHERED_SHARE", 0)
    manyheads("train", small, *start, *layout("data=3 zero=3"), before=never_whole)
    assert_follows(RUN, Path("one"))
    assert metric(RUN, "valid/bleu") == metric(Path("one"), "valid/bleu")
    assert min(metric(RUN, "valid/bleu").values()) > 5


def test_a_pipeline_runs_one_backward_pass_a_micro_batch(small):
    def count_passes(trainer, step):
        if trainer.grid.pipeline.rank == 0:
            weight = trainer.model.encoder["0"].feed_forward.up.weight
            weight.register_hook(lambda _: print("backward", flush=True))
            print("micro-batches", len(step.batches))

    out = manyheads("train", small, *layout("pipeline=2 cuts=[3] train.steps=1"), before=at_step(count_passes)).out
    assert out.split() == ["micro-batches", "2"] + ["backward"] * 2


def test_each_rank_holds_only_its_part(small):
    def report(trainer, step):
        held = sum(len(fragment.weights) for fragment in trainer.engine.fragments())
        working = sum(parameter.numel() for parameter in trainer.model.parameters())
        Path(f"rank-{trainer.grid.world.rank}.json").write_text(json.dumps([held, working]))

    manyheads(
        "train", small, *layout("tensor=2 data=2 zero=3 train.steps=1 train.validate_every=0"), before=at_step(report)
    )
    whole = sum(values.size for values in tensors(checkpoints(RUN)[-1]).values())
    for rank in range(4):
        held, working = json.loads(Path(f"rank-{rank}.json").read_text())
        assert held < 0.27 * whole
        assert working < 0.03 * whole


def no_rank_may_start():
    local_ranks.start_local_ranks = None


@pytest.mark.parametrize(
    ("text", "reason", "nearest"),
    [
        (
            "tensor=3",
            "parallel.tensor=3 does not divide model.heads=4",
            "parallel.tensor=1 parallel.pipeline=1 parallel.data=3",
        ),
        ("tensor=8", "does not divide model.heads=4", "parallel.tensor=4 parallel.pipeline=1 parallel.data=2"),
        (
            "pipeline=2 zero=3",
            "a pipeline needs parallel.zero=1 or 2",
            "parallel.pipeline=2 parallel.data=1 parallel.zero=2",
        ),
        ("tensor=2 context=4", "x parallel.context=4 does not divide model.heads=4", "parallel.context=2"),
        ("zero_bubble=true", "parallel.zero_bubble needs a pipeline", "parallel.zero_bubble=false"),
        ("pipeline=6", "more than the model's 5 layers", "parallel.pipeline=3"),
        ("data=32", "too few to feed 32 data ranks", "parallel.tensor=1 parallel.pipeline=2 parallel.data=16"),
        ("pipeline=2 cuts=[5]", "parallel.cuts=[5] must be 1 rising numbers from 1 to 4", "parallel.cuts=null"),
        ("train.micro_batch_tokens=10", "cannot hold the longest training sentence", "raise it to"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_any_rank_starts(small, text, reason, nearest):
    message = refused("train", small, *layout(text), before=no_rank_may_start)
    assert reason in message
    assert nearest in message


def test_more_ranks_than_gpus_are_refused(small):
    message = refused(
        "train", small, *layout("tensor=2 data=2"), before=lambda: setattr(stages, "gpu_count", lambda: 2)
    )
    assert "is 4 ranks, but this machine has 2 GPUs" in message
    assert "parallel.tensor=2 parallel.pipeline=1 parallel.data=1" in message
