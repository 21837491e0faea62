"""What a training job decides after each kind of fault, from the files that a launch leaves."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from support.harness import manyheads, refused, serving, without_slurm

from manyheads.checkpoint.goodput import time_spent
from manyheads.checkpoint.launches import Allocation as Held
from manyheads.checkpoint.launches import Launch
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.loading import load_config
from manyheads.launcher.slurm.recovery import Allocation
from manyheads.launcher.slurm.refit import best_layout
from manyheads.training.supervision import Fault

NODES = ["n1", "n2", "n3", "n4", "n5"]
KILLED_ON_N2 = "n2 137 3\nn1 1 0\nn3 143 4\n"


class Job:
    """Four nodes of two ranks, and one spare."""

    def __init__(self, max_retries=5):
        self.launches = 0
        self.max_retries = max_retries
        self.next = self.decide(NODES)

    def decide(self, held):
        self.folder = Path(f"run/slurm/attempts/1/0/launch-{self.launches}")
        self.launches += 1
        return Allocation(RunFolder(Path("run")), self.folder, held, 4, 2, self.max_retries, "").decide()

    def fails(self, exits="n1 1 0\n", faults=(), held=NODES, unchecked=(), saved=0):
        for node in self.next["nodes"].split():
            (self.folder / f"started-{node}").touch()
            if node not in unchecked:
                (self.folder / f"checked-{node}").touch()
        (self.folder / "exits").write_text(exits)
        for rank, fault in enumerate(faults):
            fault.write(self.folder / f"fault-{rank}.json")
        Launch(name=str(self.launches), began=0, updated=1, first_step=0, step=saved, saved=saved).save(Path("run"))
        self.next = self.decide(held)
        return self.next["nodes"]


@pytest.mark.quick
def test_a_node_is_left_out_at_its_second_fault():
    job = Job()
    assert [job.fails(KILLED_ON_N2) for _ in range(2)] == ["n2 n3 n4 n1", "n4 n5 n1 n3"]
    assert (job.next["fault"], job.next["left_out"]) == ("a rank was killed on node n2", "n2")


@pytest.mark.quick
@pytest.mark.parametrize(
    "how",
    [
        {"held": ["n1", "n2", "n4", "n5"]},
        {"exits": "n3 1\n", "unchecked": ["n3"]},
        {"faults": [Fault(message="Connection closed"), Fault(message="bad GPU", ranks=[5], is_certain=True)]},
    ],
    ids=["lost", "fails its check", "lies"],
)
def test_a_node_that_is_surely_bad_is_left_out_at_once(how):
    assert Job().fails(**how) == "n1 n2 n4 n5"


@pytest.mark.quick
def test_what_most_nodes_have_in_common_is_no_fault_of_theirs():
    job = Job()
    crashes = [Fault(message="ZeroDivisionError", ranks=[rank]) for rank in range(8)]
    for _ in range(4):
        job.fails(faults=crashes)
    assert job.fails("n2 1\nn3 1\nn4 1\n", unchecked=["n2", "n3", "n4"]) == "n2 n3 n4 n1"  # with another first node
    assert not job.next["left_out"]


@pytest.mark.quick
def test_a_fault_that_follows_a_rank_from_node_to_node_uses_up_none():
    job = Job()
    for number in range(10):
        job.fails(faults=[Fault(message="KeyError", ranks=[0])], saved=number)
    assert (job.next["action"], job.next["left_out"]) == ("train", "")


@pytest.mark.quick
def test_ranks_that_abort_after_anothers_error_are_not_blamed():
    job = Job()
    for rank in (4, 2):  # both are on n3
        job.fails("n2 134 3\nn4 134 6\nn3 1 4\n", [Fault(message="ECC error", ranks=[rank])])
    assert job.next["left_out"] == "n3"


def test_nodes_that_a_smaller_layout_leaves_idle_first_save_their_snapshots(monkeypatch):
    monkeypatch.setattr(Allocation, "_smaller_layout", lambda *_: (2, ["parallel.data=4"]))
    job = Job()
    assert job.fails(held=["n1", "n3", "n4"], saved=7) == "n1 n3"
    assert job.next["rescuers"] == "n1 n3 n4"


@pytest.mark.quick
def test_retries_are_counted_since_the_last_progress():
    job = Job(max_retries=2)
    actions = []
    for saved in (10, 10, 20, 30, 30, 30):
        job.fails(saved=saved)
        actions.append(job.next["action"])
    assert actions == ["train"] * 5 + ["give up"]


def test_the_layout_for_fewer_nodes_is_the_planners_where_the_gpus_are_known(tmp_path):
    run = RunFolder(tmp_path)
    run.write_config(load_config("11b", [f"run_dir={tmp_path}", "parallel.tensor=8", "parallel.data=8"]))
    nodes, overrides = best_layout(run, 7, 8, json.dumps(["a100", None, 8, None, None]))
    plan = json.loads(manyheads("plan", "11b", *overrides, "--gpus", 8 * nodes, "--gpu=a100", "--json").out)
    assert nodes == 7 and plan["layouts"][0]["memory_gib"]["total"] < plan["usable_gib"]
    assert best_layout(run, 1, 1, json.dumps(["a100", 8, 1, None, None])) is None


@pytest.mark.quick
def test_each_second_of_an_allocation_goes_to_one_cause():
    both = {"is_submitted": True, "saved": 0, "began": 0, "updated": 0}
    killed = Launch(name="1", first_step=0, step=100, seconds={"starting": 20, "steps": 200, "faults": 30}, **both)
    last = Launch(name="2", first_step=90, step=200, has_ended=True, given_up=10, share_of_nodes=0.5, **both)
    last.seconds = {"steps": 440, "validation": 60}
    spent = time_spent([killed, last], [Held(1000, 1800, 9)])
    expected = {"steps": 180 + 200, "lost_steps": 20 + 20, "validation": 30, "faults": 30, "idle_nodes": 250}
    assert {cause: seconds for cause, seconds in spent.seconds.items() if seconds} == expected | {"starting": 70}
    assert (spent.shares["steps"], spent.gpu_hours) == (380 / 800, 2)


def test_an_alert_reaches_a_server_and_its_address_stays_out_of_the_scripts(small):
    received = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with serving(Hook) as server:
        address = f"json://127.0.0.1:{server.server_port}/s3cret"
        Path("cluster.yaml").write_text(f"time_limit: '60'\nalerts: ['{address}']\n")
        said = manyheads("submit", small, "run_dir=run", "--cluster=cluster.yaml", "--dry-run", before=without_slurm)
        script = f"source run/slurm/site.sh; {sys.executable} -m manyheads.launcher.slurm.alerts 'run failed' '$(why)'"
        subprocess.run(["bash", "-c", script], check=True, env=os.environ)
    assert [(alert["title"], alert["message"]) for alert in received] == [("run failed", "$(why)")]
    assert "s3cret" not in said.out
    Path("cluster.yaml").write_text("time_limit: '60'\nalerts: ['nowhere://s3cret']\n")
    assert "alerts.0 is not an address" in refused("submit", small, "--cluster=cluster.yaml", "--dry-run")
    for mistake in ("alerts: 'json://s3cret'", "env: KEY=s3cret", "setup: export KEY=s3cret"):
        Path("cluster.yaml").write_text(f"time_limit: '60'\n{mistake}\n")
        assert "s3cret" not in refused("submit", small, "--cluster=cluster.yaml", "--dry-run")
