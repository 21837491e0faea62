"""One step of one rank of any layout, on fake tensors and a fake process group: shapes are real, and values absent.

It runs the model's own layers, splits and collectives, and the optimizer, but not the DeepSpeed engine.
"""

from collections.abc import Iterator
from itertools import compress

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from manyheads.backends.generic import DTYPES, GENERIC
from manyheads.config.schema import Config
from manyheads.data.loader.stream import MicroBatch
from manyheads.errors import Failure, UserError
from manyheads.launcher.layout import choose_layout
from manyheads.launcher.planner.workload import Workload
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.attention.sparse import Pattern
from manyheads.model.batch import Batch, dummy_examples
from manyheads.model.transformer import Transformer
from manyheads.parallel.grid import Grid
from manyheads.parallel.parameters import materialize


def rehearse(config: Config, ranks: tuple[int, ...]) -> Iterator[str]:
    """A line for each rank; by default for the last rank of the first, the middle and the last stage."""
    parallel = config.parallel
    if parallel.auto:
        raise UserError("a rehearsal needs a layout, and not parallel=auto: `manyheads plan` gives one to paste")
    layout = choose_layout(
        config, None, parallel.tensor * parallel.pipeline * (1 if parallel.data == "auto" else parallel.data)
    )
    a_stage = layout.ranks // layout.pipeline
    stages = dict.fromkeys([0, layout.pipeline // 2, layout.pipeline - 1])
    for rank in ranks or [(stage + 1) * a_stage - 1 for stage in stages]:
        if rank >= layout.ranks:
            raise UserError(f"--rank {rank} is not among this layout's {layout.ranks} ranks")
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.ranks)
        try:
            grid = Grid.form(GENERIC, layout.tensor, layout.pipeline)
            yield f"rank {rank} (stage {grid.pipeline.rank}, tensor rank {grid.tensor.rank}): {_step(config, grid)}"
        finally:
            dist.destroy_process_group()


def _step(config: Config, grid: Grid) -> str:
    work, train = Workload.of(config, None), config.train
    model_config, vocab_size, dtype = work.config.model, work.vocab_size, DTYPES.get(train.precision, torch.bfloat16)
    layers = work.model.stages(grid.pipeline.size, config.parallel.cuts)[grid.pipeline.rank]
    # The sides differ in length, so that one cannot pass for the other.
    longest = min(config.data.max_length, train.micro_batch_tokens)
    count = max(min(train.micro_batch_tokens, train.batch_tokens // grid.data.size) // longest, 1)
    examples = dummy_examples(model_config, [(longest, longest // 2 + 1)] * count)
    model = Transformer(model_config, vocab_size, grid.tensor, layers)
    for layer in model.blocks():
        layer.recomputes = config.parallel.activation_checkpointing
    with FakeTensorMode(allow_non_fake_inputs=True):
        materialize(model, grid.device, dtype)
        attention = AttentionBuilder(grid.backend, dtype, pattern=Pattern.of(model_config))
        batch = Batch.of(MicroBatch(examples), attention, (config.seed, 1), train.loss.build(train))
        carried = torch.zeros(model.carried_shape(batch), dtype=dtype, requires_grad=True)
        output = model(batch, carried if len(carried) else None)
        output.backward(torch.ones_like(output))
        optimizer, flat = config.optimizer.build(config.optimizer), torch.zeros(model_config.d_model)
        optimizer.step(flat, flat.clone(), {name: flat.clone() for name in optimizer.state}, 1e-3, 0.1, 1)
    sent = sum(compress((batch.source.count, batch.target.count), model.crossing(layers.stop)))
    if output.shape != ((sent, model_config.d_model) if sent else ()):
        raise Failure(f"rank {grid.world.rank} gives {list(output.shape)}, and the next stage expects {sent} tokens")
    needed = {**dict(model.named_parameters()), **({"its input": carried} if len(carried) else {})}
    if unused := [name for name, tensor in needed.items() if tensor.grad is None]:
        raise Failure(f"rank {grid.world.rank} has no gradient for {', '.join(unused)}")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    takes, gives = list(carried.shape) if len(carried) else "tokens", list(output.shape) or "the loss"
    return f"layers {layers.start} to {layers.stop - 1}, {parameters:,} parameters, {takes} -> {gives}: passed"
