"""The models, runs and data that the first release stored, as its own code made them: see tests/fixtures/make.sh."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.harness import checkpoints, copy_of_release, manyheads, metric, refused, saved_steps, scores_in, tensors

from manyheads import Callback, FeedForward

TASKS = pytest.mark.parametrize("task", ["translation", "classification"])
ANSWERING = {
    "translation": ("translate", "--input=test.en", "--n-best=1"),
    "classification": ("predict", "--input=test.tsv", "--column=1", "--scores"),
}
RUN = Path("runs/translation")


class Diverge(Callback):
    """Makes the gradients of steps 202 and 203 not finite."""

    def on_start(self, step):
        self.factor = 1
        for module in self.trainer.model.modules():
            if isinstance(module, FeedForward):
                module.register_forward_hook(lambda module, inputs, output: output * self.factor)

    def before_step(self, step):
        self.factor = torch.nan if step in (202, 203) else 1


@pytest.fixture(autouse=True)
def _release(tmp_path):
    copy_of_release("format-1", tmp_path)


def recorded_curve(name, tag):
    """Return the values by step that the release logged as it went on with this run."""
    rows = [json.loads(line) for line in Path(f"{name}.continued.jsonl").read_text().splitlines()]
    return {row["step"]: row[tag] for row in rows if tag in row}


def precision_of(run):
    return json.loads((checkpoints(Path(run))[-1] / "progress.json").read_text())["precision"]


@TASKS
def test_a_model_gives_the_same_answers(task):
    lines = manyheads(*ANSWERING[task], f"runs/{task}/model", "--precision=fp32").out.splitlines()
    for line, expected in zip(lines, Path(f"{task}.answers").read_text().splitlines(), strict=True):
        cells = line.split("\t")
        wanted = expected.split("\t")
        assert float(cells.pop(1)) == pytest.approx(float(wanted.pop(1)), abs=2e-4)
        assert cells == wanted


@TASKS
def test_a_finished_run_stays_finished_with_the_same_scores(task):
    before = scores_in(f"runs/{task}")["held-out"]
    assert "Training is done" in manyheads("run", f"{task}.yaml", "train.precision=fp32").err
    after = scores_in(f"runs/{task}")["held-out"]
    after["decode"] = {key: after["decode"][key] for key in before["decode"]}  # it has gained settings
    assert after.pop("trained_on") == 0
    assert {**after, "inputs": None} == {**before, "inputs": None}
    assert json.loads(manyheads("status", f"runs/{task}", "--json").out)["state"] == "finished"


@TASKS
def test_a_run_resumes_on_its_own_data_and_curve(task):
    """Format 1 did not record the precision, and `auto` then meant fp32 on a CPU."""
    log = manyheads("train", f"{task}.yaml", "train.steps=210", "train.log_every=1").err
    assert "in fp32" in log
    assert "Resuming from step 200" in log
    assert "Learning" not in log
    for tag in ("train/tokens", "train/lr", "train/loss", "train/perplexity", "train/grad_norm", "valid/loss"):
        assert metric(Path("runs", task), tag) == pytest.approx(recorded_curve(task, tag), rel=1e-4), tag


def test_a_run_rolls_back_to_where_it_resumed_and_not_to_its_first_weights():
    settings = ("train.steps=204", "train.rollbacks=1", "train.max_skipped_steps=2", "train.checkpoint_every=100")
    log = manyheads("train", "translation.yaml", *settings, f"train.callbacks=['{__name__}:Diverge']").err
    assert "Rolled back to the weights of step 200" in log
    assert 200 in saved_steps(RUN)


def test_a_new_run_can_start_from_an_old_model_in_todays_precision():
    one_step = ("train", "translation.yaml", f"data.dir={RUN}/data", "train.steps=1", "optimizer.lr=1e-9")
    manyheads(*one_step, "run_dir=new", f"train.init_from={RUN}/model")
    assert metric(Path("new"), "valid/loss")[1] == pytest.approx(metric(RUN, "valid/loss")[200], rel=2e-2)
    manyheads(*one_step, "run_dir=from-nothing", "train.validate_every=0")
    assert precision_of("new") == precision_of("from-nothing")


def test_prepared_data_serves_until_a_key_that_came_later_is_changed():
    """The filter of numbers is such a key."""
    prepare = ("prepare", "translation.yaml", "run_dir=new", f"data.dir={RUN}/data")
    manifest = (RUN / "data/manifest.json").read_bytes()
    manyheads(*prepare)
    assert (RUN / "data/manifest.json").read_bytes() == manifest
    assert "a different data.clean" in refused(*prepare, "data.clean.numbers=true")


def test_an_imported_t5_exports_but_must_be_imported_again_to_be_extended():
    """Its vocabulary has a start token that T5 lacks."""
    copy_of_release("format-1-t5", Path.cwd())
    assert "translations are ours" in manyheads("export", "t5", "--format=huggingface", "--output=out").out
    assert "import it again" in refused("extend", "t5", "--token=new", "--output=more")


def test_a_run_that_froze_part_of_a_t5_goes_on_without_it():
    """Its checkpoint holds the frozen weights itself."""
    copy_of_release("format-1-t5", Path.cwd())
    start = tensors(Path("t5"))
    shutil.rmtree("t5")
    assert "Resuming from step 2" in manyheads("train", "tuned.yaml", "train.steps=4", "train.precision=bf16").err
    run = Path("runs/tuned")
    assert metric(run, "train/loss") == pytest.approx(recorded_curve("tuned", "train/loss"), rel=1e-2)
    for name, values in tensors(checkpoints(run)[-1]).items():
        is_frozen = name.startswith(("encoder", "positions.source"))
        assert (values == start[name]).all() == is_frozen, name
