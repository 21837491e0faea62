"""One step of one rank of any layout, by the real engine, on fake tensors and a fake process group.

Shapes are real, and values absent. So a rank of any model fits here, and its memory and traffic can be counted.
"""

import math
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from manyheads.backends.fake import FakeGpu, Meter
from manyheads.backends.generic import DTYPES
from manyheads.backends.gpus import GPUS
from manyheads.config.checks import check_model_parts
from manyheads.config.schema import Config
from manyheads.data.loader.stream import MicroBatch
from manyheads.errors import Failure, UserError
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.batch import Batch, dummy_examples
from manyheads.model.transformer import Transformer
from manyheads.optim.update_rule import UpdateRule
from manyheads.parallel.grid import Grid
from manyheads.planner.forecast import announce_forecast
from manyheads.planner.memory import rank_memory, recomputed
from manyheads.planner.traffic import rank_traffic
from manyheads.planner.workload import Candidate, Workload
from manyheads.ranks.layout import Layout, choose_layout
from manyheads.ranks.rank import ignore_renamed_collectives
from manyheads.training.building import model_for_training

_GPU = GPUS["h100"]


class Rehearsed(NamedTuple):
    parameters: int
    passes: int
    memory: float  # bytes, at the peak
    planned_memory: float
    traffic: float  # bytes that it sends in the step
    planned_traffic: float


def rehearse(config: Config, ranks: tuple[int, ...]) -> Iterator[str]:
    """A line for each rank; by default for the last rank of the first, the middle and the last stage."""
    check_model_parts(config)
    parallel = config.parallel
    if parallel.auto:
        raise UserError("a rehearsal needs a layout, and not parallel=auto: `manyheads plan` gives one to paste")
    data = (parallel.shard_group or parallel.expert) if parallel.data == "auto" else parallel.data
    layout = choose_layout(config, None, parallel.tensor * parallel.pipeline * data)
    a_stage = layout.ranks // layout.pipeline
    stages = dict.fromkeys([0, layout.pipeline // 2, layout.pipeline - 1])
    if beyond := [rank for rank in ranks if rank >= layout.ranks]:
        raise UserError(f"--rank {beyond[0]} is not among this layout's {layout.ranks} ranks")
    passes = Workload.of(config, _GPU).passes(Candidate.of(config, layout.data))
    for rank in ranks or [(stage + 1) * a_stage - 1 for stage in stages]:
        found = rehearse_rank(config, layout, rank)
        yield (
            f"rank {rank} (stage {rank // a_stage}, tensor rank {rank % layout.tensor}): {found.parameters:,} "
            f"parameters, {found.memory / 2**30:.3g} GiB (planned {found.planned_memory / 2**30:.3g}), "
            f"{found.traffic / 1e9:.3g} GB sent "
            f"(planned {found.planned_traffic / 1e9:.3g}), {found.passes} of {passes} passes: passed"
        )
    announce_forecast(config)


def rehearse_rank(config: Config, layout: Layout, rank: int) -> Rehearsed:
    """In a process of its own, since DeepSpeed keeps its groups for good.

    A long step is cut to the passes that fill the pipeline twice. Nothing is offloaded, as there is only the host.
    """
    os.environ["DS_ACCELERATOR"] = "cpu"
    import manyheads.parallel.engine  # noqa: F401 (once for all the forks)

    work, choice = Workload.of(config, _GPU), Candidate.of(config, layout.data)
    a_pass = math.floor(work.pass_tokens(choice) / work.loss.copies)
    tokens = a_pass * min(work.passes(choice), 2 * layout.pipeline) * layout.data
    shortened = {
        "train": config.train.model_copy(update={"batch_tokens": tokens, "micro_batch_tokens": a_pass}),
        "parallel": config.parallel.model_copy(update={"offload": False}),
    }
    config = config.model_copy(update=shortened)
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(_as_rank, config, layout, rank).result()


def _as_rank(config: Config, layout: Layout, rank: int) -> Rehearsed:
    ignore_renamed_collectives()
    warnings.filterwarnings("ignore", "Accessing the data pointer")  # DeepSpeed checks its alignment
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(layout.ranks), LOCAL_RANK="0")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.ranks)
    grid = Grid.form(FakeGpu(), layout.tensor, layout.pipeline)
    grid = grid.divided(config.parallel.expert, config.parallel.shard_group)
    work, choice = Workload.of(config, _GPU), Candidate.of(config, layout.data)
    share = work.shares(choice)[grid.pipeline.rank]
    model = model_for_training(config, work.spec, work.vocab_size, grid, share.stages, recomputed(work, choice, share))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    tied = work.model.tied_parameters(work.model.stages(choice.pipeline, choice.virtual_stages, choice.cuts))

    with FakeTensorMode(allow_non_fake_inputs=True), Meter() as meter:
        _step(work, choice, model, tied, grid, meter)
    planned = sum(rank_memory(work, choice, share)), sum(rank_traffic(work, choice, share))
    return Rehearsed(parameters, work.passes(choice), meter.peak_bytes, planned[0], meter.sent_bytes, planned[1])


def _step(work: Workload, choice: Candidate, model: Transformer, tied: dict, grid: Grid, meter: Meter) -> None:
    from manyheads.parallel.deepspeed.zero3 import skip_comparing_traces
    from manyheads.parallel.engine import Engine

    skip_comparing_traces()
    config, train, rank = work.config, work.config.train, grid.world.rank
    precision = "bf16" if train.precision == "auto" else train.precision
    engine = Engine(
        model,
        tied,
        UpdateRule(config.optimizer, config.model, config.train, precision),
        config.parallel,
        work.spec,
        precision,
        grid,
    )
    if "output" in model.roles:
        work.loss.start(grid, precision)
    unused = engine.learning
    for name, parameter in unused.items():
        parameter.register_hook(partial(_note_use, unused, name))
    model.register_forward_hook(partial(_check_output, rank), with_kwargs=True)

    # The sides differ in length, so that one cannot pass for the other.
    source, target = (max(round(length), 2) for length in work.lengths)
    count = max(round(work.pass_tokens(choice) / work.loss.copies / max(source, target)), 1)
    examples = dummy_examples(config.model, [(source, target - 1), *[(source, target)] * (count - 1)])
    attention = AttentionBuilder.best(config.model, grid.backend, DTYPES[precision])
    micro = MicroBatch(config.task.cls.completed(examples)).as_sequences(work.loss.copies)
    batch = Batch.of(micro, attention, (config.seed, 1), work.loss, model=config.model)
    meter.sent_bytes = 0
    engine.step([batch] * work.passes(choice), 1e-3, lambda *_: True)
    if unused:
        raise Failure(f"rank {rank} has no gradient for {', '.join(unused)}")


def _note_use(unused: dict, name: str, _gradient: Any) -> None:
    unused.pop(name, None)


def _check_output(rank: int, model: Any, arguments: tuple, options: dict, output: torch.Tensor) -> None:
    _, sent = model.carried_shapes(arguments[0], options["virtual_stage"])
    if output.shape != (sent if sent[0] else ()):
        raise Failure(f"rank {rank} gives {list(output.shape)}, and the next stage expects {sent[0]} tokens")
