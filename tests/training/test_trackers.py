"""W&B offline and MLflow on files, and read back."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.harness import manyheads, metric, refused, wait_until

from manyheads.training import tracker_thread, trackers

RUN = Path("runs/small")
READ_BACK = """
import glob, json, mlflow
from wandb.proto.wandb_internal_pb2 import Record

client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
history = {tag: {m.step: m.value for m in client.get_metric_history(run.info.run_id, tag)} for tag in run.data.metrics}
rows = []
for path in sorted(glob.glob("runs/small/wandb/offline-run-*/*.wandb")):
    content, record, at = open(path, "rb").read(), b"", 7  # a LevelDB log, after a header
    while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) < len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last part
            items, record = Record.FromString(record).history.item, b""
            rows += [{i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}] if items else []
print(json.dumps([history, run.data.params, rows]))
"""


@pytest.fixture(autouse=True)
def _nothing_leaves_this_machine(monkeypatch, tmp_path):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_a_resumed_run_and_its_test_scores_are_one_run_in_each_tracker(small):
    both = "train.trackers=[wandb, {name: mlflow, project: mine}]"
    manyheads("train", small, both, "train.steps=2", "parallel.data=2")
    manyheads("run", small, both, "train.steps=4")
    assert not (RUN / "tensorboard").exists()
    done = subprocess.run([sys.executable, "-c", READ_BACK], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    history, parameters, rows = json.loads(done.stdout.splitlines()[-1])
    chrf = json.loads((RUN / "scores.json").read_text())["held-out"]["chrf"]
    assert {int(step): value for step, value in history["train/loss"].items()} == metric(RUN, "train/loss")
    assert (history["test/held-out/chrf"], parameters["model.d_model"]) == ({"4": chrf}, "32")
    assert [row["train/loss"] for row in rows if "train/loss" in row] == list(metric(RUN, "train/loss").values())
    assert rows[-1]["test/held-out/chrf"] == chrf
    assert len({path.name for path in RUN.glob("wandb/offline-run-*/*.wandb")}) == 1


def test_a_tracker_that_cannot_start_is_named_before_step_1(small):
    assert "wand must be one of" in refused("train", small, "train.trackers=wand")
    assert "aim is not installed" in refused("train", small, "train.trackers=aim")
    assert "mlflow did not start" in refused("train", small, "train.trackers={name: mlflow, colour: red}")


def test_a_tracker_that_fails_later_does_not_end_the_run(small):
    def break_it():
        from accelerate.tracking import TensorBoardTracker

        TensorBoardTracker.log = lambda _, values, step: "train/loss" in values and 1 / 0

    assert manyheads("train", small, "train.steps=2", before=break_it).err.count("did not take the metrics") == 1
    assert list(metric(RUN, "train/loss")) == [1, 2]


def test_a_tracker_that_is_down_holds_up_no_step_and_gets_everything_once_it_is_back(small):
    def down_until_the_last_step():
        from accelerate.tracking import MLflowTracker

        def start(_):
            if not Path("tried").exists():
                Path("tried").touch()
                raise ConnectionError("down")

        def log(_, values, step):
            wait_until(lambda: 3 in metric(RUN, "train/loss"))
            with Path("taken").open("a") as file:
                print(step, file=file)

        tracker_thread.RETRY_SECONDS = 0.01
        MLflowTracker.start = start
        MLflowTracker.log = log
        MLflowTracker.tracker = SimpleNamespace(info=SimpleNamespace(run_id="id"))
        MLflowTracker.finish = MLflowTracker.store_init_configuration = lambda *_: None

    said = manyheads("train", small, "train.trackers=mlflow", "train.steps=3", before=down_until_the_last_step).err
    assert "mlflow did not start, and is tried again" in said
    assert Path("taken").read_text().split() == ["1", "2", "3"]


@pytest.mark.parametrize(("content", "ids"), [('{"wandb": "a"}', {"wandb": "a"}), ('{"wandb": "a', {})])
def test_the_ids_of_a_release_are_read_and_damaged_ones_are_set_aside(content, ids):
    Path("trackers.json").write_text(content)
    assert trackers._read_ids(Path()) == ids
    assert Path("trackers.json").exists() == bool(ids)
