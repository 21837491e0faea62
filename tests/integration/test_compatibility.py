"""What users made with a release, by that release's own code: see tests/fixtures/make.sh."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support.harness import (
    at_step,
    checkpoints,
    copy_of_release,
    layout,
    manyheads,
    metric,
    refused,
    saved_steps,
    tensors,
)

import manyheads as package
from manyheads.backends.choice import choose_backend
from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_config import load_run_config
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.cli import main
from manyheads.config import schema
from manyheads.config.loading import earlier_defaults, load_config, merged
from manyheads.config.reading import known_keys
from manyheads.data.prepare.data_folder import check_prepared
from manyheads.errors import UserError
from manyheads.launcher.slurm.cluster import Cluster

TASKS = pytest.mark.parametrize("task", ["translation", "classification"])


@pytest.fixture(autouse=True)
def _release(tmp_path):
    copy_of_release("format-1", tmp_path)


def test_every_command_flag_key_and_export_is_still_offered():
    offered = json.loads(Path("offered.json").read_text())
    for name, flags in offered["commands"].items():
        assert set(flags) <= {flag for parameter in main.commands[name].params for flag in parameter.opts}
    for name, section in {"config": schema.Config, "cluster": Cluster}.items():
        keys = {re.sub(r"\.(0|NAME)\b", "", key) for key in known_keys(section)}
        assert set(offered[name]) - {"data.task"} <= keys  # a config's own value for it was always replaced
    assert all(getattr(package, name).__name__ == name for name in offered["exports"])


@TASKS
def test_a_model_gives_the_same_answers_and_scores(task):
    command = {
        "translation": "translate --input test.en --n-best 1",
        "classification": "predict --input test.tsv --column 1 --scores",
    }
    lines = manyheads(*command[task].split(), f"runs/{task}/model", "--precision=fp32").out.splitlines()
    for line, expected in zip(lines, Path(f"{task}.answers").read_text().splitlines(), strict=True):
        cells, wanted = line.split("\t"), expected.split("\t")
        assert float(cells.pop(1)) == pytest.approx(float(wanted.pop(1)), abs=2e-4)
        assert cells == wanted
    before = json.loads(Path(f"runs/{task}/scores.json").read_text())["held-out"]
    assert "Training is done" in manyheads("run", f"{task}.yaml", "train.precision=fp32").err
    after = json.loads(Path(f"runs/{task}/scores.json").read_text())["held-out"]
    after["decode"] = {key: after["decode"][key] for key in before["decode"]}  # it has gained settings
    assert after.pop("trained_on") == 0
    assert {**after, "inputs": None} == {**before, "inputs": None}
    assert json.loads(manyheads("status", f"runs/{task}", "--json").out)["state"] == "finished"


@TASKS
def test_a_run_resumes_on_its_own_data_and_curve(task):
    """Format 1 did not record the precision, and `auto` then meant fp32 on a CPU."""
    run = Path("runs", task)
    log = manyheads("train", f"{task}.yaml", *layout("train.steps=210 train.log_every=1")).err
    assert "in fp32" in log and "Resuming from step 200" in log and "Learning" not in log
    expected = [json.loads(line) for line in Path(f"{task}.continued.jsonl").read_text().splitlines()]
    for tag in ("train/tokens", "train/lr", "train/loss", "train/perplexity", "train/grad_norm", "valid/loss"):
        assert metric(run, tag) == pytest.approx({row["step"]: row[tag] for row in expected if tag in row}, rel=1e-4)


def test_a_run_of_a_shipped_config_keeps_the_values_that_it_began_with():
    for line in Path("shipped.jsonl").read_text().replace("/project", str(Path.cwd())).splitlines():
        begun = load_config(merged(earlier_defaults(), json.loads(line)))
        run, name = RunFolder(begun.run_dir), begun.run_dir.name
        (run / "model").mkdir(parents=True)
        run.write_config(begun)
        assert load_run_config(name) == begun
        assert load_run_config({"extends": name, "run_dir": run.path}, ["train.steps=7"]).optimizer == begun.optimizer
    assert load_run_config("multi30k").optimizer.name == "adamw"
    assert load_run_config("multi30k", ["run_dir=new"]).optimizer.name == "muon"
    assert "holds a different run" in refused("train", "multi30k", "seed=2")


def test_an_old_run_rolls_back_to_where_it_resumed_and_not_to_its_first_weights():
    def refuse(trainer, step):
        trainer.outlier_limits = (0, 0) if step.number in (202, 203) else ()

    settings = layout("train.steps=204 train.rollbacks=1 train.max_skipped_steps=2 train.checkpoint_every=100")
    log = manyheads("train", "translation.yaml", *settings, before=at_step(refuse)).err
    assert "Rolled back to the weights of step 200" in log
    assert 200 in saved_steps(Path("runs/translation"))


def test_a_new_run_can_start_from_an_old_model_in_todays_precision():
    start = ("train.init_from=runs/translation/model", "run_dir=new", "data.dir=runs/translation/data")
    manyheads("train", "translation.yaml", *start, "train.steps=1", "optimizer.lr=1e-9")
    assert metric(Path("new"), "valid/loss")[1] == pytest.approx(
        metric(Path("runs/translation"), "valid/loss")[200], rel=2e-2
    )
    assert Progress.of(Path("new/checkpoints/step-00000001")).precision == choose_backend().precision("auto")


def test_an_imported_t5_and_a_run_that_froze_part_of_it_go_on():
    """Its checkpoint holds the frozen weights itself, and its vocabulary has a start token that T5 lacks."""
    copy_of_release("format-1-t5", Path.cwd())
    start, run = tensors(Path("t5")), Path("runs/tuned")
    assert "translations are ours" in manyheads("export", "t5", "--format=huggingface", "--output=out").out
    assert "import it again" in refused("extend", "t5", "--token=new", "--output=more")
    shutil.rmtree("t5")
    assert "Resuming from step 2" in manyheads("train", "tuned.yaml", "train.steps=4", "train.precision=bf16").err
    expected = [json.loads(line) for line in Path("tuned.continued.jsonl").read_text().splitlines()]
    assert list(metric(run, "train/loss").values()) == pytest.approx([row["train/loss"] for row in expected], rel=1e-2)
    for name, values in tensors(checkpoints(run)[-1]).items():
        assert (values == start[name]).all() == name.startswith(("encoder", "positions.source")), name


def test_a_new_config_key_does_not_invalidate_prepared_data(monkeypatch):
    class Clean(schema.CleanConfig):
        spelling: bool = True

    class Data(schema.DataConfig):
        clean: Clean = Clean()

    monkeypatch.setattr("manyheads.data.prepare.data_folder.DataConfig", Data)
    config = load_config("translation.yaml")
    assert check_prepared(Data(**config.data.model_dump()), config.data_dir).examples > 150
    with pytest.raises(UserError, match=r"a different data\.clean"):
        check_prepared(Data(**config.data.model_dump() | {"clean": {"spelling": False}}), config.data_dir)


def test_a_backend_that_does_not_exist_is_refused(small, monkeypatch):
    monkeypatch.setenv("MANYHEADS_BACKEND", "tpu")
    assert "MANYHEADS_BACKEND=tpu must be generic" in refused("train", small)
