"""The CUDA path against fp32 on the CPU: `make gpu`. Commands are new processes, since CUDA does not survive a fork."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from conftest import write_project
from harness import assert_follows, layout
from toy import LARGE_OPTIONS, assert_compiles_once, batch_of, random_model, random_pairs

from manyheads.launcher.verify import TOLERANCES
from manyheads.model.spans import SpanBuilder

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True, scope="module")
def _needs_a_gpu():
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("MANYHEADS_TEST_GPU") else pytest.skip)("no GPU: run `make gpu` on one")


def command(*arguments, on_cpu=False):
    variables = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
    done = subprocess.run(
        [sys.executable, "-m", "manyheads", *map(str, arguments)], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The config's arguments and its run on the CPU. With no dropout, whose masks differ between the two."""
    folder = tmp_path_factory.mktemp("reference")
    arguments = (write_project(folder), "model.dropout=0")
    command("train", *arguments, f"run_dir={folder}/run", on_cpu=True)
    return arguments, folder / "run"


@pytest.mark.parametrize(
    "options",
    [{}, LARGE_OPTIONS, {"window": 4}, {"window": 4, "global_tokens": 1, "random_blocks": 1, "block_size": 8}],
)
def test_flash_attention_in_bf16_has_the_cpus_loss_and_gradients(options):
    (on_cpu, _), (on_gpu, _) = (random_model(d_model=32, heads=2, **options) for _ in range(2))
    pairs = random_pairs(40, longest=30)
    expected = on_cpu(batch_of(pairs, SpanBuilder.best(on_cpu.config, torch.device("cpu"), torch.float64)))
    found = on_gpu.to(GPU, torch.bfloat16)(batch_of(pairs, SpanBuilder.best(on_gpu.config, GPU, torch.bfloat16)))
    assert found.item() == pytest.approx(expected.item(), rel=1e-2)
    ours, theirs = (
        torch.cat([gradient.flatten().double().cpu() for gradient in torch.autograd.grad(total, model.parameters())])
        for total, model in ((found, on_gpu), (expected, on_cpu))
    )
    assert (ours - theirs).norm() < 5e-2 * theirs.norm()


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("options", [{}, LARGE_OPTIONS], ids=["paper", "large"])
def test_layers_compile_once_and_a_pass_never_waits_for_the_gpu(options):
    assert_compiles_once(GPU, "inductor", options, never_waiting)


@pytest.mark.parametrize(
    ("precision", "text"),
    [
        ("fp32", "train.compile=false"),
        ("fp16", "zero=2 offload=true train.compile=false"),
        ("bf16", "zero=1"),
        ("bf16", "zero=3 activation_checkpointing=true"),
        ("bf16", "data=2 zero=2"),
        ("bf16", "tensor=2"),
        ("bf16", "pipeline=2"),
    ],
)
def test_training_and_resuming_follow_the_cpu(reference, precision, text):
    if "=2" in text.replace("zero=2", "") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments, expected = reference
    settings = (*arguments, f"train.precision={precision}", *layout(text))
    log = command("train", *settings, "train.steps=12").stderr
    assert ("on cuda" in log, "Using padded attention" in log) == (True, precision == "fp32")
    command("train", *settings)
    assert_follows(Path("runs/small"), expected, *TOLERANCES[precision])


def test_translations_are_the_cpus(reference):
    (config, _), run = reference
    arguments = ("translate", run, "--input", config.with_name("test.en"), "--precision=fp32")
    assert command(*arguments).stdout == command(*arguments, on_cpu=True).stdout
