"""The package as installed, started afresh, and under real torchrun."""

import ast
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import ROOT, assert_follows

pytestmark = pytest.mark.usefixtures("built_kernels")

PACKAGES = """
    cli launcher workflow planner inference ranks training surgery interop tasks documents decoding metrics checkpoint
    optim model parallel backends data config
""".split()  # noqa: SIM905


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
    )


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]


def test_a_package_imports_only_those_below_it_and_one_file_imports_deepspeed():
    for number, package in enumerate(PACKAGES):
        for path in (ROOT / "manyheads" / package).rglob("*.py"):
            modules = [module.split(".") for module in imports_of(path)]
            assert not [
                parts for parts in modules if parts[0] == "manyheads" and set(parts[1:2]) & set(PACKAGES[:number])
            ], path
            assert any(parts[0] == "deepspeed" for parts in modules) == (path.match("deepspeed/library.py")), path


@pytest.mark.parametrize(
    ("command", "absent"),
    [
        ("--help", "pydantic"),
        ("score --hyp f --ref f --lang de", "torch"),
        ("status {}", "torch"),
        ("translate {} --input f", "deepspeed requests sympy torch._dynamo"),
    ],
)
@pytest.mark.e2e
def test_commands_import_no_more_than_they_need(trained, command, absent):
    Path("f").write_text("The dog sees the cat.\n")
    outcome = python("-X", "importtime", "-m", "manyheads", *command.format(trained).split())
    assert outcome.returncode == 0
    imported = {line.rpartition("|")[2].strip() for line in outcome.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint(absent.split())


@pytest.mark.e2e
def test_the_wheel_runs_outside_the_checkout_with_no_compiler():
    assert python("-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd(), cwd=ROOT).returncode == 0
    (wheel,) = Path().glob("*.whl")
    assert python("-m", "zipfile", "-e", wheel, "site").returncode == 0
    assert Path("site/manyheads/slurm/templates/train.sbatch").exists()
    bare = {
        "PYTHONPATH": str(Path("site").absolute()),
        "PATH": "/absent",
        "HOME": str(Path.cwd()),
        "CUDA_VISIBLE_DEVICES": "",
    }
    assert python("-c", "import manyheads; print(manyheads.__file__)", env=bare).stdout.startswith(bare["PYTHONPATH"])
    outcome = python("-m", "manyheads", "run", "quickstart", "train.steps=3", "decode.max_extra_tokens=1", env=bare)
    assert outcome.returncode == 0, outcome.stderr
    assert all(words in outcome.stdout for words in ("translation:", "BLEU", "is synthetic", "manyheads run multi30k"))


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
