"""One rank's part of the model, as a run's config has it trained."""

from collections.abc import Collection, Sequence

from manyheads.config.resolved import ModelSpec
from manyheads.config.schema import Config
from manyheads.model.transformer import Transformer
from manyheads.parallel.grid import Grid


def model_for_training(
    config: Config, spec: ModelSpec, vocab_size: int, grid: Grid, stages: Sequence[range], relieved: Collection[int]
) -> Transformer:
    """Build these stages on the meta device. `relieved` has the layers that `parallel.activation_gib` has chosen."""
    parallel = config.parallel
    model = Transformer(spec, vocab_size, grid.tensor, stages, grid.backend, grid.experts, parallel.sequence)
    every_layer = range(spec.depth)
    if parallel.activation_checkpointing:
        model.recompute(every_layer)
    if parallel.activation_offload:
        model.offload(relieved if parallel.activation_gib else every_layer)
    elif parallel.activation_gib:
        model.recompute(relieved)
    if config.train.fp8:
        model.multiply_in_training_by(grid.backend.fp8_linear())
    for virtual_stage, layers in enumerate(stages):
        if parallel.zero_bubble and layers.start:  # as `Schedule.defers` has it
            model.defer_gradients(virtual_stage)
    for layer in model.blocks():
        layer.compiles &= parallel.context == 1  # each rank's count of tokens is a number in its exchanges
    return model
