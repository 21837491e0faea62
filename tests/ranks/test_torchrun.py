"""Commands and scripts under real torchrun."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import ROOT, assert_follows, assert_same_state

pytestmark = pytest.mark.usefixtures("built_kernels")


def torchrun(nodes, ranks_per_node, *arguments, program=("-m", "manyheads")):
    """One torchrun for each node, all on this machine. Returns their exit codes and all their output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--nnodes {nodes} --nproc-per-node {ranks_per_node} --master-addr 127.0.0.1 --master-port {port}".split()
    with Path("torchrun.log").open("w") as log:
        launchers = [
            subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                    *flags,
                    f"--node-rank={node}",
                    *program,
                    *map(str, arguments),
                ],
                stdout=log,
                stderr=log,
                env=os.environ,
            )
            for node in range(nodes)
        ]
        try:
            codes = [launcher.wait(240) for launcher in launchers]
        finally:
            for launcher in launchers:
                launcher.terminate()
    return codes, Path("torchrun.log").read_text()


@pytest.mark.e2e
def test_run_under_two_torchruns_goes_from_text_to_scores(project, unbroken):
    codes, output = torchrun(2, 1, "run", project, "parallel.pipeline=2", "train.steps=6")
    assert codes == [0, 0], output
    assert output.count("held-out (30 sentences)") == 1
    assert "Checked 2 nodes" in output
    assert_follows(Path("runs/small"), unbroken("train.steps=6", "train.precision=fp32"))
    assert json.loads(Path("runs/small/scores.json").read_text())["held-out"]["sentences"] == 30


@pytest.mark.e2e
def test_verify_under_torchrun(small):
    """Its one process is spawned, as every rank on a GPU is, so it must import the user's module again."""
    Path("mine.py").write_text((ROOT / "examples/gated_attention.py").read_text())
    codes, output = torchrun(
        1, 2, "verify", small, "model.attention=mine:GatedAttention", "parallel.tensor=2", "--steps", 2
    )
    assert codes == [0], output
    assert output.count("matches one process") == 1


@pytest.mark.e2e
def test_a_wrong_rank_count_under_torchrun_is_refused_once(small):
    codes, output = torchrun(1, 2, "train", small, "parallel.tensor=4")
    assert codes != [0]
    assert output.count("is 4 ranks, but the job has 2") == 1
    assert "parallel.tensor=2 parallel.pipeline=1 parallel.data=1" in output


@pytest.mark.e2e
def test_a_script_under_torchrun_can_call_the_python_interface_twice(small):
    call = f"manyheads.train({str(small)!r}, train={{'steps': steps}}, parallel={{'data': 2}})"
    script = f"import manyheads\nfor steps in (1, 2): {call}"
    codes, output = torchrun(1, 2, "-c", script, program=("--no-python", sys.executable))
    assert codes == [0], output
    assert output.count("Resuming from step 1") == 1


@pytest.mark.e2e
@pytest.mark.parametrize("launcher", ["accelerate", "deepspeed"])
@pytest.mark.slow
def test_the_launchers_of_accelerate_and_deepspeed_start_a_job(small, unbroken, launcher):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    Path("hosts").write_text("localhost slots=2\n")  # by itself it counts one slot on a CPU
    hosts = "--hostfile=hosts --no_ssh_check --master_addr=127.0.0.1"
    words = {
        "accelerate": f"accelerate launch --multi_gpu --num_processes=2 --main_process_port={port} -m manyheads",
        "deepspeed": f"deepspeed {hosts} --master_port={port} --module manyheads",
    }
    program, *options = words[launcher].split()
    command = [Path(sys.executable).with_name(program), *options, "train", small, "parallel.data=2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr.count("data 2, ZeRO 1") == 1
    assert_same_state(Path("runs/small"), unbroken("parallel.data=2"))
