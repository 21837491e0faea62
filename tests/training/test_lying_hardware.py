"""Bits that flip in one rank's weights or gradient, on pretend nodes."""

import json
import math
import os
import sys
import time
from itertools import cycle
from pathlib import Path

import pytest
import torch
from support.harness import ROOT, assert_same_state, at_step, layout, manyheads, metric

from manyheads.parallel import watchdog
from manyheads.parallel.buckets import Bucket
from manyheads.parallel.checksums import checksum
from manyheads.parallel.deepspeed import zero3
from manyheads.training import stragglers
from manyheads.training.loop import Loop
from manyheads.training.supervision import LaunchPlan

sys.path.insert(0, str(ROOT / "benchmarks"))
from pretend_nodes import PretendJob

SETTINGS = ("train.steps=10", "train.validate_every=0")
RUN = Path("runs/small")
STEP = 8


def flip(tensor, bit, index=3):
    tensor.detach().view(-1).view(torch.int16 if tensor.element_size() == 2 else torch.int32)[index] ^= 1 << bit


def on_the_last_rank(spoil):
    def action(trainer, step):
        if step.number == STEP and trainer.grid.world.rank == trainer.grid.world.size - 1 and not done:
            done.append(True)
            trainer.engine.state.finish_gathers()
            spoil(trainer)

    done = []
    return at_step(action)


def on_two_nodes(config, text, before=None, ranks_a_node=1):
    arguments = ["train", config, *SETTINGS, "train.snapshot_every=1", *layout(text)]
    job = PretendJob(Path.cwd(), ["a", "b"], ranks_a_node, arguments, before)
    return job.finish(), job.log


def supervised(before):
    """As under the batch script, which is told of a fault through the folder `launch`."""
    Path("launch").mkdir()
    LaunchPlan(nodes=["a", "b"], allocated=2).write(Path("launch/plan.json"))
    return lambda: (os.environ.update(MANYHEADS_LAUNCH="launch"), before())


def blamed():
    fault = json.loads(min(Path("launch").glob("fault-*"), key=lambda path: path.stat().st_mtime_ns).read_bytes())
    return fault["ranks"], fault["is_certain"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_bit_changes_a_checksum_and_its_remainders(dtype):
    tensors = [torch.randn(1000).to(dtype), torch.randn(7).to(dtype)]
    before = int(checksum(tensors, torch.device("cpu")))
    width = 8 * dtype.itemsize
    for mask in (*(1 << bit for bit in range(width - 1)), -(1 << width - 1)):
        spoilt = tensors[0].clone()
        spoilt.view(getattr(torch, f"int{width}"))[500] ^= mask
        assert (int(checksum([spoilt, tensors[1]], torch.device("cpu"))) - before) % 61


def own_weights(trainer):
    flip(next(trainer.engine.fragments()).weights, 0)


def adams_moment(trainer):
    flip(next(trainer.engine.fragments()).state["exp_avg_sq"], 5)


def gathered_weights(trainer):
    flip(trainer.engine.state.copies()[0].tensors[0], 0)  # in the first rank's shard


@pytest.mark.parametrize(
    ("text", "spoil"),
    [
        ("data=2", own_weights),
        ("data=2", gathered_weights),
        ("data=2 zero=2 train.precision=bf16", gathered_weights),
        ("data=2 zero=3", own_weights),
        ("pipeline=2", adams_moment),
    ],
)
def test_the_least_bit_of_a_ranks_memory_is_found_at_once_and_never_saved(small, unbroken, text, spoil):
    has_succeeded, log = on_two_nodes(small, text, supervised(on_the_last_rank(spoil)))
    assert not has_succeeded and f"changed by themselves on rank 1 on node b, by step {STEP}" in log
    assert blamed() == ([1], True)
    assert on_two_nodes(small, text)[0]
    assert_same_state(RUN, unbroken(*SETTINGS, *layout(text)))


@pytest.mark.parametrize("saving", ["train.checkpoint_copy_gib=8", "train.checkpoint_copy_gib=0", "a snapshot"])
def test_a_bit_that_flips_just_before_a_save_is_not_kept(small, unbroken, saving):
    def before():
        save = Loop._save

        def spoilt_save(loop, decision):
            if loop.progress.step == STEP:
                loop.checkpoints.finish()
                decision = decision._replace(saves=saving != "a snapshot", takes_a_snapshot=True)
                if loop.trainer.grid.world.rank == 1:
                    own_weights(loop.trainer)
            save(loop, decision)

        Loop._save = spoilt_save

    has_succeeded, log = on_two_nodes(small, "data=2" if saving == "a snapshot" else f"data=2 {saving}", before)
    assert not has_succeeded and f"on rank 1 on node b, by step {STEP}" in log
    assert on_two_nodes(small, "data=2")[0]
    assert_same_state(RUN, unbroken(*SETTINGS, "parallel.data=2"))


def staying_broken(factors):
    """From this step on, the last rank's gradient of one weight is multiplied by each of these in turn."""

    def spoil(trainer):
        weight = trainer.model.get_parameter(next(iter(trainer.engine.learning)))
        update = trainer.update
        factor = []
        trainer.update = lambda step: (factor.append(next(factors)), update(step))[1]
        weight.register_hook(lambda gradient: gradient * (factor[-1] if factor else 1))

    return supervised(on_the_last_rank(spoil))


def test_a_device_that_is_wrong_in_another_way_each_time_is_named_and_spoils_nothing(small, unbroken):
    has_succeeded, log = on_two_nodes(small, "data=2", staying_broken(cycle([1e2, 1e3, 1e4])))
    assert not has_succeeded and "each time that it was computed: suspect rank 1 on node b" in log
    assert blamed() == ([1], True)
    assert on_two_nodes(small, "data=2")[0]
    assert_same_state(RUN, unbroken(*SETTINGS, "parallel.data=2"))


def test_a_device_that_gives_only_nan_is_not_taken_for_a_run_that_has_diverged(small):
    has_succeeded, log = on_two_nodes(
        small, "data=2 train.steps=20 train.max_skipped_steps=5", staying_broken(cycle([math.nan]))
    )
    assert not has_succeeded and "not finite only on rank 1 on node b" in log
    assert blamed() == ([1], True)


def test_a_hang_is_blamed_on_the_rank_that_hung_though_the_other_worked_on(small, monkeypatch):
    def hang(trainer, step):
        if step.number == 2 and trainer.grid.world.rank == 1:
            time.sleep(100)
        for _ in range(8 if step.number == 2 else 0):
            time.sleep(0.25)
            watchdog.beat()

    monkeypatch.setattr(watchdog, "_ROLL_CALL_SECONDS", 1)
    has_succeeded, log = on_two_nodes(small, "data=2 timeout_seconds=8", supervised(at_step(hang)))
    assert not has_succeeded and "is stuck in hang" in log
    assert blamed() == ([1], False)


def flipping_a_gradient(bit):
    """The next gradient that this rank is to send has a bit of its largest value's exponent set."""

    def spoil(_trainer):
        reduce = Bucket.reduce
        reduce_scatter = zero3._reduce_scatter

        def once(gradients):
            flip(gradients, bit, int(gradients.abs().argmax()))
            Bucket.reduce = reduce
            flipped.append(True)

        def spoilt_reduce_scatter(squares, whole, *others, **named):
            if not flipped:
                once(whole)
            reduce_scatter(squares, whole, *others, **named)

        flipped = []
        Bucket.reduce = lambda bucket: (once(bucket.gradients()), reduce(bucket))
        coalesced = zero3.deepspeed.runtime.comm.coalesced_collectives
        squares = coalesced._torch_reduce_scatter_fn.args[0] if _trainer.config.parallel.zero == 3 else None
        coalesced._torch_reduce_scatter_fn = lambda *given, **named: spoilt_reduce_scatter(squares, *given, **named)

    return on_the_last_rank(spoil)


@pytest.mark.parametrize("text", ["data=2", "data=2 zero=2", "data=2 zero=3", "pipeline=2"])
def test_a_wrong_gradient_is_computed_again_and_its_node_is_named(small, unbroken, text):
    has_succeeded, log = on_two_nodes(small, text, flipping_a_gradient(30))
    assert has_succeeded and "which was used: suspect rank 1 on node b" in log
    assert_same_state(RUN, unbroken(*SETTINGS, *layout(text)))
    assert metric(RUN, "train/perplexity") == metric(unbroken(*SETTINGS, *layout(text)), "train/perplexity")


def test_under_the_batch_script_the_step_is_saved_and_the_node_is_given_up(small):
    has_succeeded, _ = on_two_nodes(small, "data=2", supervised(flipping_a_gradient(30)))
    assert not has_succeeded and blamed() == ([1], True)
    assert (RUN / "checkpoints" / f"step-{STEP:08d}").exists()


@pytest.mark.parametrize("factor", [100, math.nan])
def test_an_outlier_that_comes_again_is_the_datas_and_raises_no_alarm(small, factor):
    def bad_data(trainer, step):
        weight = trainer.model.get_parameter(next(iter(trainer.engine.learning)))
        hooks.append(weight.register_hook(lambda gradient: gradient * factor)) if step.number == STEP else None
        if len(hooks) > 1 or (hooks and step.number != STEP):
            hooks.pop(0).remove()

    hooks = []
    outcome = manyheads("train", small, *SETTINGS, "parallel.data=2", before=at_step(bad_data))
    assert "suspect" not in outcome.err
    assert metric(RUN, "train/skipped")[STEP] == math.isnan(factor)


def test_a_node_that_stays_slow_is_given_up(small):
    def slow():
        from manyheads.backends.generic import Backend

        stragglers.LASTING_SECONDS = 0
        Backend.product_flops = lambda *_, **__: 1e9 / (1 + 9 * int(os.environ["RANK"]))

    arguments = ["train", small, *SETTINGS, "parallel.data=3"]
    job = PretendJob(Path.cwd(), ["a", "b", "c"], 1, arguments, supervised(slow))
    assert not job.finish() and "rank 2 on node c has been slow" in job.log
    assert blamed() == ([2], True)
