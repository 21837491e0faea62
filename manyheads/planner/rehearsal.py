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
from typing import NamedTuple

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
from manyheads.model.context_split import divided
from manyheads.model.transformer import Transformer
from manyheads.optim.update_rule import UpdateRule
from manyheads.parallel.grid import Grid
from manyheads.planner.candidate import Candidate
from manyheads.planner.forecast import announce_forecast
from manyheads.planner.memory import rank_memory, relieved
from manyheads.planner.traffic import rank_traffic
from manyheads.planner.workload import Workload
from manyheads.ranks.layout import Layout, choose_layout, fewest_data_ranks
from manyheads.ranks.rank import ignore_renamed_collectives
from manyheads.training.building import model_for_training

_GPU = GPUS["h100"]


class Rehearsed(NamedTuple):
    """What one rank's rehearsed step used and sent, beside the planner's estimates of the same."""

    parameters: int
    passes: int
    memory: float  # bytes, at the peak
    planned_memory: float
    traffic: float  # bytes that it sends in the step
    planned_traffic: float


def rehearse(config: Config, ranks: tuple[int, ...]) -> Iterator[str]:
    """Rehearse a step of each of these ranks, and yield a line on its memory and traffic. Then log the forecast.

    With no ranks, it takes the last rank of the first, the middle and the last stage.
    """
    check_model_parts(config)
    parallel = config.parallel
    if parallel.auto:
        raise UserError("a rehearsal needs a layout, and not parallel=auto: `manyheads plan` gives one to paste")
    data = fewest_data_ranks(parallel) if parallel.data == "auto" else parallel.data
    layout = choose_layout(config, None, parallel.ranks_an_example * data)
    ranks_per_stage = layout.ranks // layout.pipeline
    stages = dict.fromkeys([0, layout.pipeline // 2, layout.pipeline - 1])
    if beyond := [rank for rank in ranks if rank >= layout.ranks]:
        raise UserError(f"--rank {beyond[0]} is not among this layout's {layout.ranks} ranks")
    passes = Workload.of(config, _GPU).passes(Candidate.of(config, layout.data))
    for rank in ranks or [(stage + 1) * ranks_per_stage - 1 for stage in stages]:
        result = rehearse_rank(config, layout, rank)
        yield (
            f"rank {rank} (stage {rank // ranks_per_stage}, tensor rank {rank % layout.tensor}): {result.parameters:,} "
            f"parameters, {result.memory / 2**30:.3g} GiB (planned {result.planned_memory / 2**30:.3g}), "
            f"{result.traffic / 1e9:.3g} GB sent "
            f"(planned {result.planned_traffic / 1e9:.3g}), {result.passes} of {passes} passes: passed"
        )
    announce_forecast(config)


def rehearse_rank(config: Config, layout: Layout, rank: int) -> Rehearsed:
    """Run one step of one rank on fake tensors, in a process of its own since DeepSpeed keeps its groups for good.

    A long step is cut to the passes that fill the pipeline twice. The optimizer stays on the device.
    """
    os.environ["DS_ACCELERATOR"] = "cpu"
    import manyheads.parallel.engine  # noqa: F401 (once for all the forks)

    workload = Workload.of(config, _GPU)
    candidate = Candidate.of(config, layout.data)
    pass_tokens = math.floor(workload.pass_tokens(candidate) * layout.context / workload.copies)
    tokens = pass_tokens * min(workload.passes(candidate), 2 * layout.pipeline) * layout.data
    tokens = max(tokens // workload.loss.samples, 1)
    shortened = {
        "train": config.train.model_copy(update={"batch_tokens": tokens, "micro_batch_tokens": pass_tokens}),
        "parallel": config.parallel.model_copy(update={"offload": False}),
    }
    config = config.model_copy(update=shortened)
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(_as_rank, config, layout, rank).result()


def _as_rank(config: Config, layout: Layout, rank: int) -> Rehearsed:
    """Make this process the given rank of a fake process group, build its part of the model, and meter one step."""
    ignore_renamed_collectives()
    warnings.filterwarnings("ignore", "Accessing the data pointer")  # DeepSpeed checks its alignment
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(layout.ranks), LOCAL_RANK="0")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.ranks)
    grid = Grid.form(FakeGpu(), layout.tensor, layout.pipeline)
    grid = grid.divided(config.parallel.expert, config.parallel.shard_group, layout.context)
    workload = Workload.of(config, _GPU)
    candidate = Candidate.of(config, layout.data)
    share = workload.shares(candidate)[grid.pipeline.rank]
    model = model_for_training(
        config, workload.spec, workload.vocab_size, grid, share.stages, relieved(workload, candidate, share)
    )
    parameters = sum(parameter.numel() for parameter in model.parameters())
    tied = workload.model.tied_parameters(
        workload.model.stages(candidate.pipeline, candidate.virtual_stages, candidate.cuts)
    )

    with FakeTensorMode(allow_non_fake_inputs=True), Meter() as meter:
        _step(workload, candidate, model, tied, grid, meter)
    return Rehearsed(
        parameters=parameters,
        passes=workload.passes(candidate),
        memory=meter.peak_bytes,
        planned_memory=sum(rank_memory(workload, candidate, share)),
        traffic=meter.sent_bytes,
        planned_traffic=sum(rank_traffic(workload, candidate, share)),
    )


def _step(workload: Workload, candidate: Candidate, model: Transformer, tied: dict, grid: Grid, meter: Meter) -> None:
    """Run one step of the engine on dummy examples. Fail if an output has the wrong shape or a gradient is missing."""
    from manyheads.parallel.deepspeed.zero3 import skip_comparing_traces
    from manyheads.parallel.engine import Engine

    skip_comparing_traces()
    config = workload.config
    train = config.train
    rank = grid.world.rank
    precision = "bf16" if train.precision == "auto" else train.precision
    engine = Engine(
        model,
        tied,
        UpdateRule(config.optimizer, config.model, config.train, precision),
        config.parallel,
        workload.spec,
        precision,
        grid,
    )
    if "output" in model.roles:
        workload.loss.start(grid, precision)
    unused = engine.learning
    for name, parameter in unused.items():
        parameter.register_post_accumulate_grad_hook(partial(_note_use, unused, name))
    model.register_forward_hook(partial(_check_output, rank), with_kwargs=True)

    # The sides differ in length, so that one cannot pass for the other.
    source, target = (max(round(length), 2) for length in workload.stored_lengths)
    count = max(round(workload.pass_tokens(candidate) * candidate.context / workload.copies / max(source, target)), 1)
    lengths = [(source, target - 1)] + [(source, target)] * (count - 1)
    examples = workload.loss.completed(config.task.cls.completed(dummy_examples(workload.spec, lengths)))
    attention = AttentionBuilder.best(config.model, grid.backend, DTYPES[precision])
    micro = MicroBatch(examples).as_sequences(workload.loss.copies)
    batch = divided(Batch.of(micro, attention, (config.seed, 1), workload.loss, model=config.model), grid.context)
    meter.sent_bytes = 0
    engine.step([batch] * workload.passes(candidate), 1e-3, lambda *_: True)
    if unused:
        raise Failure(f"rank {rank} has no gradient for {', '.join(unused)}")


def _note_use(unused: dict, name: str, _parameter: torch.Tensor) -> None:
    """Take a parameter out of `unused`, as its gradient arrives."""
    unused.pop(name, None)


def _check_output(rank: int, model: Transformer, arguments: tuple, options: dict, output: torch.Tensor) -> None:
    """Fail if a stage's output lacks the shape that the next stage expects. This is a forward hook."""
    _, sent = model.carried_shapes(arguments[0], options["virtual_stage"])
    if output.shape != (sent if sent[0] else ()):
        raise Failure(f"rank {rank} gives {list(output.shape)}, and the next stage expects {sent[0]} tokens")
