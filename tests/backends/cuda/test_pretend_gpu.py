"""What only the pretend GPU can show, and that its checks catch mistakes: `make test-cuda`."""

import multiprocessing
import os
import re
import weakref
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from support import steps
from support.gpu import GPU, LARGE, RUN, SHORT, on_ranks, watch_steps
from support.harness import Command, assert_follows, layout, manyheads
from support.toy import LARGE_OPTIONS, batch_of, random_pairs, smoothed
from torch.utils._python_dispatch import TorchDispatchMode

from manyheads.backends.choice import choose_backend
from manyheads.backends.cuda import Nccl
from manyheads.backends.exchange import Exchange, done
from manyheads.config.loading import load_config
from manyheads.config.resolved import ModelSpec
from manyheads.data.loader import reader_rotation
from manyheads.errors import RankCrashed
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.feed_forward.dense import Dense
from manyheads.model.transformer import Transformer
from manyheads.parallel.deepspeed import engines, settings, zero3
from manyheads.parallel.grid import Grid
from manyheads.parallel.parameters import materialize
from manyheads.planner.candidate import Candidate
from manyheads.planner.hardware import Hardware
from manyheads.planner.traffic import rank_traffic
from manyheads.planner.workload import Workload
from manyheads.training import loop
from manyheads.training.trainer import Trainer
from manyheads.workflow.verify import TOLERANCES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU != "pretend", reason="run `make test-cuda`")]

EAGER = layout("train.precision=bf16 train.compile=false")


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    """Or one would hold all of so small a model."""
    monkeypatch.setattr(settings, "FEWEST_IN_A_BUCKET", 1)


def in_a_fork(work, *arguments):
    # The first call after a fork makes torch's pool of threads again. If autograd's threads race to it, one aborts.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), torch.set_num_threads, (1,)) as pool:
        return pool.submit(work, *arguments).result()


@pytest.mark.parametrize("text", ["data=2", "data=2 zero=3", "tensor=2", "pipeline=2"])
def test_ranks_that_share_one_gpu_over_gloo_follow_the_cpu(cpu_run, monkeypatch, text):
    monkeypatch.setenv("MANYHEADS_SHARE_GPU", "2")
    manyheads("train", cpu_run[0], *SHORT, *EAGER, *layout(text))
    assert_follows(RUN, cpu_run[1], *TOLERANCES["bf16"])


def build_and_look(config, grid):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            if (
                torch.is_tensor(result)
                and not result.is_meta
                and result.shape == (config.model.d_ff, config.model.d_model)
            ):
                found.add((result.device.type, result.dtype))
            return result

    found = set()
    with Watching():
        Trainer(config, grid)
    assert found == {("cuda", torch.bfloat16)}


@pytest.mark.parametrize("text", ["data=1", "pipeline=2", "data=2 zero=3"])
def test_a_stage_is_built_on_the_device_in_the_working_type(small, text):
    on_ranks(build_and_look, load_config(small, [*EAGER, *layout(text)]))


def assert_gathered_weights_go(config, grid):
    """Before the backward pass, no gathered matrix of the first layer is left."""
    trainer = steps.started(config, grid)
    gathered = []
    model = trainer.model
    model.encoder["0"].register_forward_pre_hook(
        lambda layer, _: gathered.extend(weakref.ref(p.untyped_storage()) for p in layer.parameters())
    )
    model.register_forward_hook(lambda *_: alive.append(sum(storage() is not None for storage in gathered)))
    alive = []
    trainer.update(next(trainer.steps(0, 0)))
    assert gathered and alive[0] == 0, "autograd holds gathered weights"


@pytest.mark.parametrize("compiles", [False, True])
def test_zero_3_lets_go_of_a_layers_weights(small, compiles):
    on_ranks(
        assert_gathered_weights_go,
        load_config(small, [*EAGER, *layout(f"data=2 zero=3 train.compile={compiles}")]),
    )


# One rank of 1,024

WIDE = "model.d_model=128 model.d_ff=512 model.encoder_layers=3 model.decoder_layers=3 train.micro_batch_tokens=150"


def one_of_1024(config, rank):
    """What it sends in a step, and how many of those exchanges began before its last gradient was made."""
    from support.pretend_gpu.nccl import SENT

    os.environ.update(RANK=str(rank), WORLD_SIZE="1024", LOCAL_RANK="0")
    reader_rotation.FEWEST_RANKS = 2000  # no other rank is there to read for this one
    dist.init_process_group("absent", store=dist.HashStore(), rank=rank, world_size=1024)
    grid = Grid.form(choose_backend(), config.parallel.tensor, config.parallel.pipeline)
    trainer, before_gradient = Trainer(config, grid), []  # absent ranks could not agree on routes
    trainer.start_afresh()
    for parameter in trainer.model.parameters():
        parameter.register_hook(lambda _: before_gradient.append(len(SENT)))
    for step in islice(trainer.steps(0, 0), 2):
        SENT.clear()
        assert trainer.update(step).applied
    return SENT, before_gradient[-1], grid.tensor.members, len(step.batches)


def assert_sends_as_planned(small, text, rank):
    overrides = [*EAGER, *layout(f"{WIDE} {text}")]
    parallel = load_config(small, overrides).parallel
    data = 1024 // (parallel.tensor * parallel.pipeline)
    config = load_config(small, [*overrides, f"train.batch_tokens={data * 400}"])
    sent, overlapped, tensor_group, passes = in_a_fork(one_of_1024, config, rank)
    work = Workload.of(config, Hardware.of("h100", None, 8).gpu)
    choice = Candidate.of(config, data)
    assert passes == work.passes(choice) == 3
    planned = rank_traffic(work, choice, work.shares(choice)[rank * parallel.pipeline // 1024])

    found = Counter()
    for collective, ranks, size in sent:
        kinds = {"send": "pipeline", "all_gather": "weights"}
        found["tensor" if tuple(ranks) == tensor_group else kinds.get(collective, "gradients")] += size
    for kind, size in planned._asdict().items():
        assert found[kind] == pytest.approx(size, rel=0.05, abs=64), f"{kind} differs from the plan"
    return sent, overlapped


@pytest.mark.parametrize(
    ("text", "rank"),
    [
        ("zero=2", 1023),
        ("tensor=4 zero=3 activation_checkpointing=true", 0),
        ("tensor=2 pipeline=4 cuts=[2,4,5]", 0),
        ("tensor=2 pipeline=4 cuts=[2,4,5]", 513),
        (f"tensor=2 pipeline=4 cuts=[2,4,5] {LARGE} model.tie_embeddings=false", 1023),
    ],
    ids=lambda value: str(value).replace(LARGE, "large"),
)
def test_a_rank_of_1024_sends_what_the_planner_charges(small, text, rank):
    assert_sends_as_planned(small, text, rank)


def test_zero_1_sends_six_bytes_a_parameter_once_and_beside_the_backward_pass(small):
    sent, overlapped = assert_sends_as_planned(small, "zero=1", 700)
    count = sum(
        parameter.numel()
        for parameter in Transformer(load_config(small, layout(WIDE)).resolved_model(), 607).parameters()
    )
    assert sum(size for *_, size in sent) <= 6 * 1.01 * count  # but for the padding of buckets to 1,024 shards
    early, late = (
        sum(one.bytes for one in part if one.collective == "reduce_scatter")
        for part in (sent[:overlapped], sent[overlapped:])
    )
    assert early > 4 * late > 0


# The real compiler


def compile_for_an_h100(options, recomputes):
    from support.pretend_gpu import inductor

    graphs = inductor.install()
    backend = choose_backend()
    backend.start_compiling()
    assert graphs, "nothing compiles"
    torch._dynamo.config.suppress_errors = False
    config = ModelSpec(encoder_layers=1, decoder_layers=1, d_model=1024, d_ff=4096, heads=16, **options)
    model = materialize(Transformer(config, 500, backend=backend), backend.device, torch.bfloat16)
    for layer in model.blocks():
        layer.compiles = True
        layer.recomputes = recomputes
    attention = AttentionBuilder.best(config, backend, torch.bfloat16)
    counts = []
    for step, sentences in enumerate([None, 100, 300, 2]):  # the trial's; then fewer and more than 5 x 2^20 activations
        pairs = random_pairs(sentences, seed=step, longest=56) if sentences else [([4] * 255, [4] * 255)] * 32
        model(batch_of(pairs, attention, (17 * step, 5 * step), noise=(1, step), loss=smoothed(0.1))).backward()
        counts.append(len(graphs))
    assert not torch._dynamo.utils.counters["graph_break"]
    return (
        counts,
        [graph.code for graph in graphs],
        [kernel.metadata.target.arch for graph in graphs for kernel in graph.kernels.values()],
    )


@pytest.mark.parametrize(
    ("options", "recomputes"),
    [({}, False), pytest.param(LARGE_OPTIONS, True, marks=pytest.mark.slow)],
    ids=["paper", "large"],
)
def test_inductor_builds_each_layers_kernels_for_sm_90_once(options, recomputes):
    counts, codes, architectures = in_a_fork(compile_for_an_h100, options, recomputes)
    assert counts == [8] * 4  # the trial; each kind of layer, each way; the embeddings' mask; the softmax's two halves
    assert len(architectures) > 20
    assert set(architectures) == {90}
    assert not any("async_compile.cpp" in code for code in codes)
    (softmax,) = (code for code in codes if "aten.where" in code and "aten.exp" in code and "aten.amax" not in code)
    assert not re.search(r"empty_strided_cuda\(.*torch\.float32", softmax), "the logits are written out in fp32"


# Planted mistakes


def with_a_mistake(small, text):
    with pytest.raises(RankCrashed) as crash:
        on_ranks(watch_steps, load_config(small, [*SHORT, *EAGER, *layout(text)]))
    return str(crash.value)


def test_a_collective_of_a_host_tensor_is_caught(small, monkeypatch):
    agree = loop.agree
    monkeypatch.setattr(loop, "agree", lambda grid, *rest: (grid.world.sum_(torch.ones(1)), agree(grid, *rest))[1])
    assert "NCCL's all_reduce got a tensor on cpu" in Command("train", small, *EAGER, "parallel.data=2").finish().err


def test_an_exchange_that_is_not_waited_for_is_caught(small, monkeypatch):
    begin = Nccl.all_gather_together_
    monkeypatch.setattr(Nccl, "all_gather_together_", lambda *arguments: (begin(*arguments), done)[1])
    outcome = Command("train", small, *EAGER, *layout("data=2 train.max_skipped_steps=2")).finish()
    assert "gradients were not finite" in outcome.err


def test_deepspeeds_exchange_of_shapes_is_caught_waiting(small, monkeypatch):
    monkeypatch.setattr(
        engines._PipelineEngine, "_INSTRUCTION_MAP", engines.pipe.engine.PipelineEngine._INSTRUCTION_MAP
    )
    assert "called a synchronizing CUDA operation" in with_a_mistake(small, "pipeline=2")


def test_a_batch_in_memory_that_is_not_pinned_is_caught_waiting(small, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    assert "a copy of memory that is not pinned" in with_a_mistake(small, "data=1")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x * 1 if len(x) % 2 else x, "compiled again"),
        (lambda x: torch._dynamo.graph_break() or x, "compile whole"),
    ],
    ids=["by shape", "in parts"],
)
@pytest.mark.slow
def test_a_layer_that_compiles_badly_is_caught(small, monkeypatch, mistake, message):
    forward = Dense.forward
    monkeypatch.setattr(Dense, "forward", lambda self, x, tokens: forward(self, mistake(x), tokens))
    assert message in with_a_mistake(small, "train.compile=true train.graphs=false model.decoder_layers=1")


def test_an_all_reduce_of_the_gradients_is_caught(small, monkeypatch):
    monkeypatch.setattr(Exchange, "reduce_scatter_", lambda self, flat: self.sum_(flat) or done)
    with pytest.raises(AssertionError, match="gradients differs from the plan"):
        assert_sends_as_planned(small, "zero=1", 0)


def test_saving_views_of_gathered_weights_is_caught(small, monkeypatch):
    monkeypatch.setattr(zero3, "_saving_by_reference", lambda _: torch.enable_grad())
    with pytest.raises(RankCrashed, match="autograd holds gathered weights"):
        on_ranks(assert_gathered_weights_go, load_config(small, [*EAGER, *layout("data=2 zero=3")]))
