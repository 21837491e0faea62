"""`change` on a run that is training, `train.epochs`, and what `status` and `clean` say of a run."""

import json
import shutil
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from support.harness import (
    Command,
    assert_same_state,
    at_step,
    layout,
    manyheads,
    metric,
    refused,
    saved_steps,
    steps_done,
    wait_until,
)

from manyheads import load
from manyheads.checkpoint.launches import launches_of
from manyheads.lease import Lease
from manyheads.training import steering
from manyheads.workflow import live_change

RUN = Path("runs/small")
STEP = 4


@contextmanager
def held_in_a_step(*arguments):
    """A command whose step `STEP` lasts until the run has been left a request."""

    def before():
        steering._SECONDS_BETWEEN_LOOKS = 0
        at_step(lambda _, step: step.number == STEP and wait_until(lambda: list(RUN.glob("requests/*.json"))))()

    command = Command(*arguments, before=before)
    try:
        wait_until(lambda: steps_done(RUN) == STEP - 1)
        yield command
    finally:
        command.signal_all(signal.SIGKILL)


def status(*runs):
    return [json.loads(line) for line in manyheads("status", *runs, "--json").out.splitlines()]


@pytest.mark.parametrize("text", ["data=1", "pipeline=2 data=2"])
def test_a_live_change_gives_the_curve_of_the_same_phase_planned(small, text):
    changes = ("optimizer.lr=0.002", "train.batch_tokens=300", "model.dropout=0.2", "train.steps=9")
    with held_in_a_step("run", small, *layout(text)) as training:
        said = manyheads("change", RUN, *changes).out
        assert training.finish().code == 0
    assert f"from step {STEP + 1} on" in said
    phase = {"after": STEP, "optimizer": {"lr": 0.002}, "train": {"batch_tokens": 300}, "model": {"dropout": 0.2}}
    manyheads("train", small, "run_dir=planned", f"phases=[{json.dumps(phase)}]", "train.steps=9", *layout(text))
    assert_same_state(RUN, Path("planned"))
    assert metric(RUN, "train/loss") == metric(Path("planned"), "train/loss")
    recorded, planned = (yaml.safe_load(Path(run, "config.yaml").read_text()) for run in (RUN, "planned"))
    assert (recorded["phases"], recorded["train"]) == (planned["phases"], planned["train"])
    assert status(RUN)[0]["state"] == "finished"


def test_other_corpora_are_prepared_and_taken_up(project):
    for lang in ("en", "de"):
        Path(f"few.{lang}").write_text("".join(Path(f"train.{lang}").read_text().splitlines(True)[:60]))
    corpora = "[{source: few.en, target: few.de}]"
    with held_in_a_step("train", project, "train.steps=7", "train.checkpoint_every=1") as training:
        wait_until(lambda: STEP - 1 in saved_steps(RUN))

        def as_if_begun_before_those_saves():
            live_change._step_reached = lambda _: 1

        manyheads("change", RUN, f"data.train={corpora}", before=as_if_begun_before_those_saves)
        assert training.finish().code == 0
    manyheads(
        "train", project, "run_dir=planned", f"phases=[{{after: {STEP}, data: {{train: {corpora}}}}}]", "train.steps=7"
    )
    assert_same_state(RUN, Path("planned"))


def test_a_checkpoint_and_a_validation_on_request_change_nothing(small, unbroken):
    with held_in_a_step("train", small, "train.checkpoint_every=0") as training:
        assert status(RUN)[0]["state"] == "training"
        assert "model.d_model cannot change while" in refused("change", RUN, "model.d_model=64")
        assert "optimizer.lr" in refused("change", RUN, "optimizer.lr=fast")
        assert "in use by another command" in refused("clean", RUN, "--free")
        said = manyheads("change", RUN, "--checkpoint", "--validate").out
        assert training.finish().code == 0
    assert said == f"Validated step {STEP}. Saved {RUN.absolute()}/checkpoints/step-{STEP:08d}\n"
    assert (saved_steps(RUN), list(metric(RUN, "valid/loss"))) == ([STEP, 20], [STEP, 20])
    assert_same_state(RUN, unbroken())
    assert "has finished" in refused("change", RUN, "optimizer.lr=0.1")


def test_a_change_that_the_run_cannot_take_is_refused_and_it_goes_on(small, unbroken):
    with held_in_a_step("train", small) as training:
        wait_until(lambda: launches_of(RUN)[-1].step == STEP - 1)
        assert "would end the run at step 1" in refused("change", RUN, "train.epochs=0.001")
        assert "must hold the longest" in refused("change", RUN, "train.batch_tokens=2")
        assert training.finish().code == 0
    assert_same_state(RUN, unbroken())


def test_a_killed_run_is_dead_and_takes_a_change_when_it_goes_on(small):
    with held_in_a_step("train", small, "train.checkpoint_every=2") as training:
        wait_until(lambda: saved_steps(RUN))
        time.sleep(3)  # for its record, which is written about once a second
    training.finish()
    wait_until(lambda: status(RUN)[0]["state"] == "dead")
    assert status(RUN)[0]["seconds_spent"]["lost_steps"] > 0
    assert "is not training now" in manyheads("change", RUN, "optimizer.lr=0.002").out
    assert "From step 4: optimizer.lr=0.002" in manyheads("train", small).err

    (found,) = status(RUN)
    spent = found["seconds_spent"]
    assert (found["state"], found["recoveries"], metric(RUN, "run/recoveries")[20]) == ("trained", 1, 1)
    assert spent["lost_steps"] > 0 and spent["faults"] > 0.5 and spent["validation"] > 0
    assert found["goodput"] == pytest.approx(spent["steps"] / sum(spent.values()))
    shutil.copytree(RUN, "runs/copy")
    assert [each["run"] for each in status("runs")] == ["runs/copy", "runs/small"]
    assert len(manyheads("status", RUN, "runs/copy").out.splitlines()) == 3


@pytest.mark.parametrize(
    "setting", ["phases=[]", "phases=[{after: 6, train: {batch_tokens: 400}}]", "data.short_first=150"]
)
def test_a_run_of_so_many_epochs_ends_within_a_step_of_them(project, setting):
    arguments = (project, "train.epochs=2.5", setting, "train.validate_every=0")
    manyheads("run", *arguments)
    *_, before, last = metric(RUN, "train/epoch").values()
    assert abs(last - 2.5) < 1.1 * (last - before)
    assert status(RUN)[0]["state"] == "finished"
    assert "Training is done" in manyheads("train", *arguments).err
    manyheads("train", RUN / "config.yaml", "train.steps=40")
    assert steps_done(RUN) == 40
    assert "keep one" in refused("train", *arguments, "train.steps=3")


def test_clean_frees_only_what_can_be_made_again(project):
    manyheads("train", project, "data.dir=null", "train.steps=5")
    (RUN / "checkpoints/.step-00000009.partial").mkdir()
    (RUN / "checkpoints/.step-00000009.partial/weights").write_bytes(bytes(5000))
    (RUN / "notes.txt").write_text("mine")
    assert "To free 5 kB, add --free" in manyheads("clean", RUN).out
    manyheads("run", project, "data.dir=null", "train.steps=5")
    before = {path for path in RUN.rglob("*") if path.is_file()}

    Path("train.en").rename("away")
    assert "its text is not at hand" in manyheads("clean", RUN).out
    Path("away").rename("train.en")
    with Lease(RUN / ".data.lease"):
        assert "in use by another command" in refused("clean", RUN, "--free")
    manyheads("train", project, "run_dir=runs/other", f"data.dir={RUN}/data", "train.steps=1")
    assert "since other uses it too" in manyheads("clean", RUN, "--free").out
    shutil.rmtree("runs/other")
    manyheads("clean", RUN, "--free")
    gone = {path.relative_to(RUN).parts[:2] for path in before if not path.exists()}
    assert {parts for parts in gone if parts[0] != "data"} == {("checkpoints", ".step-00000009.partial")}
    assert not (RUN / "data").exists() and load(RUN).translate(["The dog."])
    assert "Resuming from step 5" in manyheads("train", project, "data.dir=null", "train.steps=6").err
