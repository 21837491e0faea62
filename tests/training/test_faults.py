"""Nothing is lost, and no failure goes unnamed."""

import os
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support.harness import (
    ROOT,
    Command,
    assert_same_state,
    at_step,
    checkpoints,
    flip_a_bit,
    layout,
    manyheads,
    metric,
    refused,
    saved_steps,
    steps_done,
    tensors,
    wait_until,
)

from manyheads import checkpoint, lease
from manyheads.checkpoint.progress import Progress
from manyheads.errors import Failure
from manyheads.model import inference, losses, transformer
from manyheads.parallel import watchdog
from manyheads.parallel.deepspeed import engines

RUN = Path("runs/small")
ENDLESS = ("train.steps=100000", "train.validate_every=0")


def on_rank(rank, step_number, fault):
    return at_step(lambda trainer, step: (trainer.grid.world.rank, step.number) == (rank, step_number) and fault())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def beat_until_the_fault():
    while not Path("fault").exists():
        watchdog.beat()
        time.sleep(0.1)


def started(small, *overrides):
    command = Command("train", small, *ENDLESS, *overrides)
    wait_until(lambda: steps_done(RUN) >= 2 or not command.is_running)
    return command


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda: 1 / 0, ["rank 2 on", "ZeroDivisionError"]),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["rank 2 on", "killed by SIGKILL", "train.micro_batch_tokens"]),
        (lambda: time.sleep(600), ["no progress for 2 s", "rank 2 on", "stuck in <lambda>"]),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), ["no progress for 2 s", "rank 2 does not answer"]),
    ],
    ids=["raises", "is killed", "hangs", "freezes"],
)
def test_a_failed_rank_ends_all_and_is_named(small, fault, words):
    def before():
        # The short time-out starts with the fault, so that a busy machine does not trip it sooner.
        os.register_at_fork(after_in_child=lambda: threading.Thread(target=beat_until_the_fault).start())
        on_rank(2, 3, lambda: (Path("fault").touch(), fault()))()

    command = Command("train", small, *ENDLESS, *layout("pipeline=2 data=2 timeout_seconds=2"), before=before)
    ranks = wait_until(lambda: len(command.ranks) == 4 and command.ranks)
    outcome = command.finish(90)
    message = outcome.err.partition("error: ")[2].splitlines()[0]
    assert outcome.code == 1
    assert all(word in message for word in words), outcome.err
    assert not any(f"rank {other} " in message for other in (0, 1, 3))
    assert all(map(has_ended, ranks))
    assert words[-1] in (RUN / "logs/train.log").read_text()


def poison(steps):
    """A `before` that makes one gradient on the last rank infinite in these steps."""

    def action(trainer, step):
        grid = trainer.grid
        if grid.world.rank == grid.world.size - 1:
            trainer.is_poisoned = step.number in steps
            if not hasattr(trainer, "hook"):
                weight = trainer.model.decoder["1"].feed_forward.up.weight
                trainer.hook = weight.register_hook(lambda grad: grad + torch.inf if trainer.is_poisoned else grad)

    return at_step(action)


@pytest.mark.parametrize(
    ("precision", "text"),
    [
        *((precision, "data=2 zero=3") for precision in ("fp32", "bf16", "fp16")),  # DeepSpeed's own check in each
        ("fp32", "tensor=2 pipeline=2 cuts=[3]"),
        ("fp16", "pipeline=2 cuts=[3]"),
        ("bf16", "data=2 zero=2 offload=true"),
    ],
)
def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step_on_all(small, precision, text):
    overrides = layout(
        f"{text} train.precision={precision} train.steps=3 train.checkpoint_every=1 train.validate_every=0"
    )
    assert "Skipped step 2" in manyheads("train", small, *overrides, before=poison({2})).err
    first, second, third = (tensors(path) for path in checkpoints(RUN))
    np.testing.assert_equal(first, second)
    assert all(np.isfinite(third[name]).all() and (third[name] != second[name]).any() for name in third)
    assert metric(RUN, "train/skipped") == {1: 0, 2: 1, 3: 0}
    assert Progress.of(checkpoints(RUN)[-1]).adam_steps == 2
    if precision == "fp16":
        manyheads("train", small, *layout("train.precision=fp16 train.steps=4 train.validate_every=0"))
        assert metric(RUN, "train/loss_scale") == {1: 65536, 2: 32768, 3: 32768, 4: 32768}


def test_a_run_of_skipped_steps_stops_training_and_keeps_the_last_good_checkpoint(small, unbroken):
    overrides = ("train.max_skipped_steps=12", "average.last=1", "train.keep_checkpoints=1")
    outcome = Command("train", small, *overrides, before=poison(range(6, 99))).finish()
    assert outcome.code == 1
    assert "not finite for 12 steps in a row" in outcome.err
    assert saved_steps(RUN) == [5]
    manyheads("train", small)
    assert_same_state(RUN, unbroken())


@pytest.mark.parametrize(
    ("stop", "code"),
    [
        (lambda command: os.kill(command.pid, signal.SIGTERM), 143),
        (lambda command: command.signal_all(signal.SIGTERM), 143),
        (lambda command: command.signal_all(signal.SIGINT), 130),
    ],
    ids=["TERM", "TERM to the group", "Ctrl-C"],
)
def test_a_signal_saves_and_stops(small, stop, code):
    command = started(small, "parallel.data=2", "train.checkpoint_every=0")
    stop(command)
    outcome = command.finish()
    assert outcome.code == code
    assert saved_steps(RUN) == [steps_done(RUN)]
    assert f"Saved step {steps_done(RUN)} and stopped" in outcome.err
    assert "Traceback" not in outcome.err


def test_ranks_do_not_outlive_a_killed_launcher(small):
    command = started(small, "parallel.data=2")
    ranks = command.ranks
    os.kill(command.pid, signal.SIGKILL)
    command.finish()
    wait_until(lambda: all(map(has_ended, ranks)), 20)


def test_a_second_trainer_is_refused(small):
    command = started(small)
    try:
        assert f"is in use by process {command.ranks[0].pid}" in refused("train", small, *ENDLESS)
        assert command.is_running
    finally:
        command.signal_all(signal.SIGKILL)
        command.finish()


def test_a_dead_nodes_lease_expires_and_its_holder_learns_of_the_loss(monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.5)

    def hold_and_freeze():
        with lease.Lease(Path("lease")) as held:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(Failure, match="lost its lease"):
                wait_until(held.check, 10)
        sys.exit(7)

    holder = Command(before=hold_and_freeze)
    wait_until(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)
    with lease.Lease(Path("lease")) as ours:
        holder.signal_all(signal.SIGCONT)
        assert holder.finish().code == 7
        ours.check()


def ahead_of_the_second_save(fault):
    return on_rank(1, 10, lambda: (wait_until(lambda: saved_steps(RUN)), fault()))


@pytest.mark.parametrize("budget", [8, 0])
def test_training_goes_on_while_a_copy_is_written_and_waits_if_there_is_no_room_for_one(small, unbroken, budget):
    def slow_disk():
        save = checkpoint.tensors._save

        def slowly(path, pieces):
            if "step-00000005" in str(path) and path.name.startswith("weights"):
                wait_until(lambda: steps_done(RUN) == 9) if budget else time.sleep(1)
                print(steps_done(RUN), flush=True)
            save(path, pieces)

        checkpoint.tensors._save = slowly

    def before():
        slow_disk()
        at_step(lambda _, step: step.number == 10 and wait_until(lambda: saved_steps(RUN)))()

    out = manyheads("train", small, "parallel.data=2", f"train.checkpoint_copy_gib={budget}", before=before).out
    assert out.split() == ["9" if budget else "5"] * 2
    np.testing.assert_equal(tensors(checkpoints(RUN)[0]), tensors(checkpoints(unbroken("parallel.data=2"))[0]))
    assert Progress.of(checkpoints(RUN)[0]).step == 5


def test_a_kill_during_a_save_leaves_the_earlier_checkpoint_usable(small, unbroken):
    def die_in_the_save():
        checkpoint.tensors.sha256_of_file = lambda _: os.killpg(0, signal.SIGKILL)

    assert (
        Command("train", small, "parallel.data=2", before=ahead_of_the_second_save(die_in_the_save)).finish().code == -9
    )
    assert saved_steps(RUN) == [5]
    assert list(RUN.glob("checkpoints/.step-00000010.partial/*"))
    manyheads("train", small, "parallel.data=2")
    assert_same_state(RUN, unbroken("parallel.data=2"))
    assert not list(RUN.glob("checkpoints/.*"))


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))


def test_a_write_that_fails_during_a_save_leaves_the_earlier_checkpoint_usable(small, unbroken):
    outcome = Command("train", small, "parallel.data=2", before=ahead_of_the_second_save(fill_the_disk)).finish()
    assert outcome.code == 1
    assert "step-00000010: rank 1" in outcome.err
    assert "Traceback" not in outcome.err
    assert [path.name for path in (RUN / "checkpoints").iterdir()] == ["step-00000005"]
    manyheads("train", small, "parallel.data=2")
    assert_same_state(RUN, unbroken("parallel.data=2"))


def test_a_checkpoint_write_is_tried_before_step_1(small):
    outcome = Command("train", small, before=fill_the_disk).finish()
    assert outcome.code == 1
    assert "cannot save" in outcome.err
    assert steps_done(RUN) == 0


def too_much_memory(*_):
    return torch.empty(1 << 60, dtype=torch.uint8, device="cpu")


@pytest.mark.parametrize(
    ("owner", "name", "setting"),
    [
        (engines, "materialize", "parallel.tensor"),
        (losses.base, "fused_cross_entropy", "train.micro_batch_tokens"),
        (inference, "log_probabilities", "decode.batch_size"),
    ],
)
def test_running_out_of_memory_shows_before_step_1_and_names_the_setting(small, owner, name, setting):
    message = refused("train", small, "parallel.data=2", before=lambda: setattr(owner, name, too_much_memory))
    assert "out of memory" in message
    assert setting in message
    assert steps_done(RUN) == 0


def test_no_micro_batch_is_larger_than_the_one_tried(small):
    def print_sizes():
        forward = transformer.Transformer.forward

        def patched(model, batch, carried=None, read_out=None, virtual_stage=0):
            print(max(len(batch.source.ids), len(batch.labels)))
            return forward(model, batch, carried)

        transformer.Transformer.forward = patched

    tried, *real = map(int, manyheads("train", small, "train.validate_every=0", before=print_sizes).out.split())
    assert tried == 110 >= max(real)


@pytest.mark.parametrize("pattern", ["weights-*", "optimizer-*", "progress.json", "optimizer.json", "tokenizer.model"])
def test_a_damaged_checkpoint_is_named_and_passed_over(small, unbroken, pattern):
    shutil.copytree(unbroken(), RUN)
    (victim,) = checkpoints(RUN)[-1].glob(pattern)
    flip_a_bit(victim)
    outcome = manyheads("train", small, "train.steps=21")
    assert f"Passing over the checkpoint step-00000020: {victim.absolute()} is damaged" in outcome.err
    assert "Resuming from step 15" in outcome.err
    np.testing.assert_equal(tensors(victim.parent), tensors(checkpoints(unbroken())[-1]))


def test_with_no_whole_checkpoint_to_resume_from_nothing_is_touched(small, unbroken):
    shutil.copytree(unbroken(), RUN)
    for folder in checkpoints(RUN)[-2:]:
        next(folder.glob("weights-*")).unlink()
    assert "train.init_from=" in refused("train", small)
    assert saved_steps(RUN) == [5, 10, 15, 20]


def test_a_short_soak(small):
    sys.path.insert(0, str(ROOT / "benchmarks"))
    from soak import soak

    report = soak(
        small, ["parallel.pipeline=2", "parallel.data=2", "train.checkpoint_every=1"], Path("soak"), kills=4, seed=0
    )
    assert report.kills == 4
    assert report.identical
