"""The package as installed and started afresh, and what its parts import."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import ROOT

pytestmark = pytest.mark.usefixtures("built_kernels")

PACKAGES = """
    cli launcher workflow planner inference ranks training surgery interop tasks documents decoding metrics checkpoint
    fitting optim model parallel backends data config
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
def test_a_rank_starts_without_inductor_and_mlflow():
    outcome = python("-c", "import sys, manyheads.training.start; print(*sys.modules)")
    imported = set(outcome.stdout.split())
    assert "deepspeed.runtime.zero.muon.muon_optimizer" in imported, outcome.stderr
    assert imported.isdisjoint({"torch._inductor.compile_fx", "mlflow"})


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
