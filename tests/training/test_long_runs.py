"""A long run looks after itself, alike on every layout."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support.harness import (
    Command,
    assert_follows,
    assert_same_state,
    assert_weights_are_close,
    at_step,
    layout,
    manyheads,
    metric,
    saved_steps,
    small_blocks,
    steps_done,
    term_at,
)

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.data.loader import order, reader_rotation

RUN = Path("runs/small")
WATCHFUL = layout("train.outlier_deviations=6 train.valid_beam=0 train.micro_batch_tokens=200 train.steps=22")


def with_spikes(*numbers, then=lambda: None):
    """The loss of these steps, and so their gradient, is a hundred times what it would be."""

    def spike(trainer, step):
        if step.number in numbers:
            step.batches[:] = [replace(one, loss=lambda out, loss=one.loss: 100 * loss(out)) for one in step.batches]

    return lambda: (at_step(spike)(), then())


def skipped(run):
    return [step for step, was in metric(run, "train/skipped").items() if was]


def test_an_outlier_is_skipped_on_any_layout_and_after_a_resume(small):
    log = manyheads("train", small, *WATCHFUL, "run_dir=one", before=with_spikes(19)).err
    assert "Skipped step 19: its loss or gradient was an outlier" in log
    assert skipped(Path("one")) == [19]

    def forbid(trainer, step):
        trainer.outlier_limits = (0, 0) if step.number == 19 else ()

    manyheads("train", small, *WATCHFUL, "run_dir=without", before=at_step(forbid))
    assert_same_state(Path("one"), Path("without"))

    manyheads("train", small, *WATCHFUL, "train.steps=17", "train.validate_every=0")
    manyheads("train", small, *WATCHFUL, *layout("data=2 zero=3"), before=with_spikes(19))
    assert_follows(RUN, Path("one"))
    assert_weights_are_close(RUN, Path("one"))


def test_a_run_that_diverges_goes_back_to_sound_weights_and_on_with_later_data(small):
    def poison(trainer, step):
        for fragment in trainer.engine.fragments() if step.number == 5 else ():
            fragment.weights.fill_(float("nan"))  # step 5 is applied and saved, and spoils every step after it

    settings = layout("train.rollbacks=1 train.max_skipped_steps=2 train.checkpoint_every=1 train.steps=9")
    settings += layout("train.precision=bf16 train.valid_beam=0 average.last=9")
    settings += layout("train.check_hardware=false")  # which would take the poison for a fault of the memory
    log = manyheads("run", small, *settings, "run_dir=one", before=at_step(poison)).err
    assert "Rolled back to the weights of step 4, and passed over the data up to step 7" in log
    assert ModelFolder.find(Path("one")).card.steps == [1, 2, 3, 4, 7, 8, 9]

    def forbid(trainer, step):
        trainer.outlier_limits = (0, 0) if 4 < step.number <= 7 else ()

    manyheads("train", small, *settings, "train.max_skipped_steps=9", "run_dir=without", before=at_step(forbid))
    assert_same_state(Path("one"), Path("without"))

    split = Command("train", small, *settings, *layout("pipeline=2"), before=lambda: (at_step(poison)(), term_at(6)()))
    assert split.finish().code == 143
    assert "Rolled back to the weights of step 4" in manyheads("train", small, *settings, "parallel.data=2").err
    assert metric(RUN, "train/loss")[9] == pytest.approx(metric(Path("one"), "train/loss")[9], rel=1e-2)


def test_a_slow_rank_is_named(small):
    def slow_down(trainer, step):
        if step.number == 1 and trainer.grid.world.rank == 1:
            trainer.model.register_forward_pre_hook(lambda *_: time.sleep(0.3))
        trainer.grid.backend.product_flops = lambda _: 1e9  # other tests share these cores

    log = manyheads(
        "train", small, *layout("data=2 train.steps=4 train.validate_every=0"), before=at_step(slow_down)
    ).err
    assert "warning: Rank 1 on" in log
    assert set(metric(RUN, "speed/slowest_rank").values()) == {1}


def test_a_job_saves_by_the_clock_without_changing_what_is_averaged(small, monkeypatch):
    def note(trainer, step):
        if step.number == 4:
            print(saved_steps(RUN), flush=True)

    monkeypatch.setenv("MANYHEADS_SAVE_MINUTES", "1e-9")
    out = manyheads("train", small, "train.steps=8", before=at_step(note)).out
    manyheads("average", RUN)
    assert "2" in out
    assert ModelFolder.find(RUN).card.steps == [5, 8]


def test_ranks_that_take_turns_to_read_get_the_same_steps_and_all_stop_at_damage(project, monkeypatch):
    manyheads("prepare", project, before=small_blocks)
    monkeypatch.setattr(order, "WINDOW_EXAMPLES", 20)
    settings = layout("train.steps=8 train.validate_every=0")
    manyheads("train", project, *settings, "run_dir=one")
    monkeypatch.setattr(reader_rotation, "FEWEST_RANKS", 2)
    monkeypatch.setattr(reader_rotation, "_MOST_RANKS", 2)
    monkeypatch.setattr(reader_rotation, "_WINDOWS_A_TURN", 1.5)

    def damage(trainer, step):
        if step.number == 2 and trainer.grid.is_main:
            shutil.copytree("data", "whole")
            for path in Path("data").glob("*.tar"):
                path.write_bytes(bytes(path.stat().st_size))

    outcome = Command("train", project, *settings, "parallel.data=2", before=at_step(damage)).finish()
    assert (outcome.code, "is damaged near byte" in outcome.err) == (2, True)
    assert 2 <= steps_done(RUN) == saved_steps(RUN)[-1] < 8
    shutil.copytree("whole", "data", dirs_exist_ok=True)
    manyheads("train", project, *settings, "parallel.data=4")
    assert metric(RUN, "train/loss") == pytest.approx(metric(Path("one"), "train/loss"), rel=1e-4)
