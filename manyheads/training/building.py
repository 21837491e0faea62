"""One rank's part of the model, as a run's config has it trained."""

from collections.abc import Collection, Sequence

from manyheads.config.resolved import ModelSpec
from manyheads.config.schema import Config
from manyheads.model.transformer import Transformer
from manyheads.parallel.grid import Grid


def model_for_training(
    config: Config, spec: ModelSpec, vocab_size: int, grid: Grid, stages: Sequence[range], recomputed: Collection[int]
) -> Transformer:
    """Build these stages on the meta device. The layers whose numbers are in `recomputed` keep no activations."""
    model = Transformer(spec, vocab_size, grid.tensor, stages, grid.backend, grid.experts, config.parallel.sequence)
    model.recompute(recomputed)
    if config.train.fp8:
        model.multiply_in_training_by(grid.backend.fp8_linear())
    return model
