"""A run that has failed says so, and no command destroys what a run has."""

import json
import math
import resource
import shutil
from pathlib import Path

import pytest
from support.harness import (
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
    without_slurm,
)

from manyheads.checkpoint import tensors
from manyheads.checkpoint.progress import Progress, Validation
from manyheads.optim.adamw import AdamW

RUN = Path("runs/small")


def status():
    return json.loads(manyheads("status", RUN, "--json").out)


def everything_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.parent.name != "logs"}


@pytest.mark.parametrize(
    ("steps", "cause"), [(20, "19 of its 20 steps were skipped"), (1, "validation loss of step 1")]
)
def test_a_run_that_diverges_fails_however_short_it_is(small, steps, cause):
    outcome = Command("run", small, "optimizer.lr=1e30", f"train.steps={steps}").finish()
    assert outcome.code == 1
    assert cause in outcome.err
    assert not (RUN / "model").exists()
    assert (found := status())["state"] == "dead"
    assert cause in found["last_error"]


def test_one_that_an_earlier_version_called_finished_has_diverged(small, unbroken):
    shutil.copytree(unbroken(), RUN)
    last = checkpoints(RUN)[-1]
    Progress.of(last).model_copy(update={"adam_steps": 1}).write(last / "progress.json")
    assert status()["state"] == "diverged"
    assert Command("run", small).finish().code == 1


def test_a_few_skipped_steps_are_no_divergence():
    healthy = Progress(data_fingerprint="", step=20, adam_steps=15, skipped_in_a_row=2, loss=3)
    assert healthy.divergence is None
    assert healthy.model_copy(update={"loss": math.nan}).divergence
    assert healthy.model_copy(update={"validations": [Validation(step=20, loss=math.inf)]}).divergence


@pytest.mark.parametrize("lost", ["optimizer", "checkpoints"])
def test_a_run_that_cannot_resume_does_not_start_over(small, unbroken, lost):
    shutil.copytree(unbroken(), RUN)
    manyheads("average", RUN)
    for folder in checkpoints(RUN)[: -2 if lost == "optimizer" else None]:
        shutil.rmtree(folder)
    for path in RUN.glob("checkpoints/*/optimizer*"):
        path.unlink()
    before = everything_in(RUN)
    whole = [RUN / "model", *checkpoints(RUN)][-1].absolute()
    for command in (["train"], ["submit", "--cluster=cpu", "--dry-run", "parallel.data=auto"]):
        assert f"train.init_from={whole}" in refused(command[0], small, *command[1:], "train.steps=21")
    assert everything_in(RUN) == before


@pytest.mark.parametrize("ranks", [1, 2])
def test_when_the_data_folder_goes_the_run_saves_and_can_go_on(project, unbroken, ranks):
    def remove(trainer, step):
        if step.number == 2 and trainer.grid.is_main:
            shutil.rmtree("data")

    outcome = Command("train", project, f"parallel.data={ranks}", before=at_step(remove)).finish()
    last = max(metric(RUN, "train/loss"))
    assert outcome.code == 1
    assert f"train-00000.tar'. Step {last} is saved" in outcome.err
    assert saved_steps(RUN)[0] == 5 < saved_steps(RUN)[-1] == last < 20
    manyheads("train", project, f"parallel.data={ranks}")
    assert_same_state(RUN, unbroken(*["parallel.data=2"][: ranks - 1]))


def test_no_message_advises_removing_data_that_checkpoints_need(project):
    own = "data.dir=null"
    more = "data.train.1={source: test.en, target: test.de}"
    manyheads("prepare", project, own)
    assert "remove it" in refused("prepare", project, own, more)
    manyheads("train", project, own, "train.steps=1", "train.validate_every=0")
    for message in (refused("train", project, own, more), refused("submit", project, own, more, "--cluster=cpu")):
        assert "Keep it" in message and "train.init_from=" in message and "remove" not in message.lower()


def test_a_dry_run_leaves_a_runs_config_alone(small, trained):
    shutil.copytree(trained, RUN)
    before = everything_in(RUN)
    arguments = (RUN / "config.yaml", f"run_dir={RUN}", "train.steps=999", "parallel.data=auto")
    manyheads("submit", *arguments, "--cluster=cpu", "--dry-run", before=without_slurm)
    assert before.items() <= everything_in(RUN).items()
    assert status()["state"] == "finished"
    assert "steps: 999" in (RUN / "slurm/config.yaml").read_text()
    assert 'mv "$run/slurm/config.yaml" "$run/config.yaml"' in (RUN / "slurm/train.sbatch").read_text()


@pytest.mark.parametrize("pattern", ["checkpoints/*240/weights-*", "checkpoints/*240/progress.json", "model/weights-*"])
def test_status_names_a_damaged_file(trained, pattern):
    shutil.copytree(trained, RUN)
    flip_a_bit(victim := next(RUN.glob(pattern)))
    assert (found := status())["state"] == "damaged"
    assert str(victim) in found["problem"]


def test_status_sees_that_a_file_too_large_to_hash_is_cut_short(trained, monkeypatch):
    monkeypatch.setattr(tensors, "QUICK_TO_HASH_BYTES", 0)
    shutil.copytree(trained, RUN)
    assert status()["state"] == "finished"
    (victim := next(RUN.glob("model/weights-*"))).write_bytes(victim.read_bytes()[:-1])
    assert status()["state"] == "damaged"


def test_stray_lines_in_the_metrics_are_passed_over_and_kept(small, unbroken):
    shutil.copytree(unbroken(), RUN)
    stray = ["7", '{"note": "mine"}', '{"step": "x"}', "[" * 2000, "null", '{"step": 3, "train/loss": "low"}']
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write("\n".join(stray) + '\n{"step": 21, "train/lo')
    (RUN / "scores.json").write_text("[1]")
    assert "20 of 20" in manyheads("status", RUN).out
    manyheads("train", small, "train.steps=21")
    *_, last = lines = (RUN / "metrics.jsonl").read_text().splitlines()
    assert lines[20:-1] == stray
    assert json.loads(last)["step"] == 21


def test_a_write_that_fails_names_its_file(project, trained):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))

    assert refused("prepare", project, before=small_disk).startswith(f"{Path('data').absolute()}: File too large")
    message = refused("translate", trained, "--beam=1", "--input=train.en", "--output=out.de", before=small_disk)
    assert message.startswith("out.de: File too large")


def test_the_trial_step_leaves_nothing_in_the_optimizers_state(small, unbroken):
    def spoil_the_first_step():
        step = AdamW.step

        def spoiling(self, weights, gradient, state, *rest):
            step(self, weights, gradient, state, *rest)
            for values in () if gradient.any() else state.values():
                values.fill_(1)

        AdamW.step = spoiling

    manyheads("train", small, before=spoil_the_first_step)
    assert_same_state(RUN, unbroken())


def test_scores_can_be_turned_off_on_resume_and_the_best_by_them_is_kept(trained):
    shutil.copytree(trained, RUN)
    bleu = metric(RUN, "valid/bleu")
    best = min(bleu, key=lambda step: (-bleu[step], metric(RUN, "valid/loss")[step]))
    settings = "train.valid_beam=0 train.steps=246 train.validate_every=2 train.checkpoint_every=1 average.last=1"
    manyheads("train", RUN / "config.yaml", f"run_dir={RUN}", *layout(settings), "train.keep_checkpoints=1")
    assert 246 in metric(RUN, "valid/loss") and metric(RUN, "valid/bleu") == bleu
    assert best in saved_steps(RUN)


def test_a_warm_up_longer_than_the_run_is_warned_of(small):
    assert "reaches only 0.5% of its peak" in manyheads("prepare", small, "optimizer.warmup_steps=4000").err
    assert "warning" not in manyheads("prepare", small, "optimizer.warmup_steps=20").err
