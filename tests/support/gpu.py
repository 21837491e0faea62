"""What the tests of the CUDA path share, on a real GPU and on the pretend one."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from manyheads.backends.generic import Backend
from manyheads.ranks.layout import choose_layout
from manyheads.ranks.local_ranks import start_local_ranks
from manyheads.workflow.stages import TRAINING_MODULES
from support import steps
from support.harness import layout, manyheads
from support.toy import LARGE_OPTIONS

GPU = os.environ.get("MANYHEADS_TEST_GPU")  # real or pretend
RUN = Path("runs/small")


SHORT = layout("train.steps=8 train.checkpoint_every=4 train.micro_batch_tokens=60 train.samples=1")


LARGE = " ".join(f"model.{key}={value}" for key, value in LARGE_OPTIONS.items())


def in_a_new_process(*arguments, **variables):
    command = [sys.executable, "-m", "manyheads", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def with_variables(variables, arguments):
    os.environ.update(variables)
    Backend.timed_size = 256
    outcome = manyheads(*arguments)
    return outcome.out, outcome.err


def on_the_cpu(*arguments):
    """Run a command with no GPU, on the backend that has a GPU's masks, and return its output and its log."""
    variables = {"CUDA_VISIBLE_DEVICES": "", "MANYHEADS_BACKEND": "generic"}
    if GPU == "real":
        return in_a_new_process(*arguments, **variables)
    # This process has the pretend GPU for good. The server is started afresh, once, and imports for all its forks.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["manyheads.cli", "manyheads.workflow.whole_run", *TRAINING_MODULES])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(with_variables, os.environ | variables, arguments).result()


def on_the_gpu(*arguments):
    if GPU == "real":
        return in_a_new_process(*arguments)
    outcome = manyheads(*arguments)
    return outcome.out, outcome.err


def on_ranks(work, config):
    start_local_ranks(partial(work, config), choose_layout(config, None), 480)


def watch_steps(config, grid):
    trainer = steps.started(config, grid, before_any_exchange=(graphs := []).append)
    if config.train.compile and grid.pipeline.size > 1:
        assert graphs == [steps.graph_count()], "a stage compiled while another waited for it"
    if config.train.compile:
        steps.assert_compiled_once(trainer)
    if grid.backend.collectives == "nccl" or grid.world.size == 1:  # gloo's exchanges go by way of the host
        steps.assert_passes_never_wait(trainer)
