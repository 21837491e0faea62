"""The fast routes' trials at the start of a run, with mistakes planted on the pretend GPU: `make test-cuda`."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from support.gpu import GPU, RUN
from support.harness import Command, assert_same_state, checkpoints, layout, manyheads

from manyheads.backends import cuda
from manyheads.backends.generic import Backend
from manyheads.backends.graphs import Recording
from manyheads.checkpoint.progress import Progress
from manyheads.model.feed_forward.dense import Dense
from manyheads.ranks.layout import Layout
from manyheads.ranks.local_ranks import start_local_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU != "pretend", reason="run `make test-cuda`")]

BRIEF = layout("train.precision=bf16 train.compile=false train.steps=2 train.validate_every=0")
ALL_FAST = {"attention": "tiles", "loss_products": "fp32_output", "passes": "graphs"}


def train(small, *overrides):
    """The log, and the routes that the last checkpoint records."""
    log = manyheads("train", small, *BRIEF, *overrides).err
    return log, Progress.of(checkpoints(RUN)[-1]).routes.chosen


def turned_off(log):
    return [line for line in log.splitlines() if "Turned off" in line]


def test_a_kernel_that_is_wrong_on_one_rank_is_turned_off_on_all(small, monkeypatch):
    def peeking(queries, keys, values, offsets):
        window = (-1, 1) if offsets.window == (-1, 0) and os.environ["RANK"] == "1" else offsets.window
        return tiles(queries, keys, values, offsets._replace(window=window))

    tiles = cuda._PACKED_KERNELS["tiles"]
    monkeypatch.setitem(cuda._PACKED_KERNELS, "tiles", peeking)
    log, routes = train(small, "parallel.data=2")
    assert routes == ALL_FAST | {"attention": "flash"}
    (line,) = turned_off(log)
    for part in (
        "`tiles` for attention",
        "1 of 2 ranks, such as rank 1",
        "the decoder's attention",
        "H100",
        "torch 2.",
    ):
        assert part in line
    monkeypatch.setattr(cuda, "_PACKED_KERNELS", {"flash": cuda._PACKED_KERNELS["flash"]})
    manyheads("train", small, *BRIEF, "parallel.data=2", "run_dir=flash")
    assert_same_state(RUN, Path("flash"))


def test_kernels_that_fail_leave_the_plain_routes_to_a_teacher_too(small, monkeypatch):
    teacher = Path("teacher").absolute()
    log = manyheads("train", small, *BRIEF, f"run_dir={teacher}", "train.routes.attention=padded").err
    assert "Route for attention: padded (as train.routes asks)" in log
    assert "Running without CUDA graphs, because attention is padded anew for each batch" in log

    def failing(*_, **__):
        raise RuntimeError("no kernel image is available\nfor this device")

    for kernel in cuda._PACKED_KERNELS:
        monkeypatch.setitem(cuda._PACKED_KERNELS, kernel, failing)
    monkeypatch.setattr(torch, "addmm", failing)
    log, routes = train(small, "train.loss.name=distillation", f"train.loss.teacher={teacher}")
    assert routes == {"attention": "padded", "loss_products": "plain"}
    assert len(turned_off(log)) == 3
    assert "it failed with RuntimeError: no kernel image is available (" in log


@pytest.mark.parametrize("is_masked", [True, False])
def test_an_expert_with_no_tokens_gets_a_gradient_of_zeros_or_its_kernel_is_turned_off(small, monkeypatch, is_masked):
    if not is_masked:
        monkeypatch.setattr(cuda._ZeroGradientIfUnused, "apply", lambda weight, _: weight)
    log, routes = train(small, "model.experts=32")
    assert routes["expert_products"] == ("grouped" if is_masked else "looped")
    assert "Skipped" not in log
    assert log.count("without CUDA graphs, because experts get another count of tokens") == 1


def read_counts_of_a_layer(grid):
    backend = grid.backend
    reads = []
    backend.capability = (8, 0)
    backend.read_counts = lambda *given: reads.append(1) or Backend.read_counts(backend, *given)
    x = torch.ones(5, 8, device=grid.device).bfloat16()
    weight = torch.ones(2, 8, 8, device=grid.device).bfloat16()
    sizes = backend.group_sizes(torch.tensor([2, 3], device=grid.device), x)
    y = backend.grouped_linear(backend.grouped_linear(x, weight, None, sizes), weight, None, sizes)
    return len(reads), y.unique().tolist()


def test_an_a100_reads_the_experts_counts_once_a_layer():
    assert start_local_ranks(read_counts_of_a_layer, Layout(), 480) == (1, [64])


def test_a_layer_that_compiles_wrongly_runs_eagerly(small, monkeypatch):
    forward = Dense.forward
    monkeypatch.setattr(Dense, "forward", lambda *given: forward(*given) * (2 if torch.compiler.is_compiling() else 1))
    shallow = layout("model.encoder_layers=1 model.decoder_layers=1")
    log, routes = train(small, *shallow, "train.compile=true")
    assert routes == ALL_FAST | {"layers": "eager"}
    assert "the output of layer 0 differs" in turned_off(log)[0]
    manyheads("train", small, *BRIEF, *shallow, "run_dir=eager")
    assert_same_state(RUN, Path("eager"))


def test_a_host_value_baked_into_a_graph_is_caught(small):
    log, routes = train(small, "model.feed_forward=support.plugins:ReadsTheHost", "parallel.pipeline=2")
    assert routes == ALL_FAST | {"passes": "eager"}
    assert "`graphs` for passes" in turned_off(log)[0]
    assert "differs from the plain route's" in turned_off(log)[0]


def test_a_pass_that_cannot_be_captured_runs_eagerly(small, monkeypatch):
    forward = Dense.forward
    monkeypatch.setattr(Dense, "forward", lambda *given: forward(*given) + 0 * given[1].sum().item())
    log, routes = train(small, "parallel.data=2")
    assert routes == ALL_FAST | {"passes": "eager"}
    assert "operation not permitted when stream is capturing" in turned_off(log)[0]


def test_a_replay_that_raises_on_one_rank_ends_the_job_with_advice(small, monkeypatch):
    replay = Recording.replay
    monkeypatch.setattr(
        Recording, "replay", lambda recording: 1 / 0 if os.environ["RANK"] == "1" else replay(recording)
    )
    outcome = Command("train", small, *BRIEF, "parallel.data=2").finish()
    assert outcome.code == 1
    assert "on rank 1 with ZeroDivisionError: division by zero. Set train.graphs=false" in outcome.err


def test_the_fastest_route_is_kept_and_a_resumed_run_keeps_it(small, monkeypatch):
    def clock(slow_routes, backend, work):
        work()
        is_replayed = backend.routes.get("passes")
        return 2.0 if (is_replayed or backend.routes["attention"]) in slow_routes else 1.0

    def slow(*routes):
        for name in ("seconds_of", "kernel_seconds_of"):
            monkeypatch.setattr(cuda.CudaBackend, name, lambda *given: clock(routes, *given))

    slow("tiles", "graphs")
    manyheads("train", small, *BRIEF, "train.steps=3", "run_dir=unbroken")
    log, routes = train(small)
    assert routes == ALL_FAST | {"attention": "flash", "passes": "eager"}
    assert "Route for attention: flash (tiles 2,000.00 ms, flash 1,000.00 ms)" in log
    slow("flash", "eager")
    assert train(small, "train.steps=3")[1] == routes
    assert_same_state(RUN, Path("unbroken"))
    assert train(small, "train.steps=4", "train.micro_batch_tokens=90")[1] == ALL_FAST  # so it is timed again


def time_products(grid):
    matrix = torch.ones(384, 384, device=grid.device)
    timers = (partial(Backend.seconds_of, grid.backend), partial(cuda.real_kernel_seconds_of, grid.backend))
    calls = []
    seconds = [timer(lambda: calls.append(matrix @ matrix)) for timer in timers]
    return min(seconds) > 0, len(calls)


def test_the_real_clocks_run_the_work_once_more_than_they_time_it():
    assert start_local_ranks(time_products, Layout(), 480) == (True, 8)


def test_an_encoder_alone_keeps_its_compiled_layers(prepared_task):
    """Its labels are no tokens, so the mask of real target tokens does not apply to them."""
    log, routes = train(prepared_task("classification"), *layout("train.compile=true model.encoder_layers=1"))
    assert not turned_off(log)
    assert "layers" in routes
