"""A model folder to this rank's part of a model that is ready to decode."""

from functools import partial

from manyheads.backends.generic import DTYPES
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.data.tasks.sequences import word_marks
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.costs import pipeline_stages
from manyheads.model.inference import Inference
from manyheads.model.transformer import Transformer
from manyheads.parallel.grid import Grid
from manyheads.parallel.parameters import build_on, fill, placement_of
from manyheads.parallel.tensor import Matrix
from manyheads.parallel.watchdog import beat


def load_for_inference(folder: ModelFolder, grid: Grid, precision: str = "auto") -> Inference:
    card = folder.card
    dtype = DTYPES[grid.backend.precision(precision)]
    folder.weights.verify(grid.world.rank, grid.world.size, beat)
    layers = pipeline_stages(card.model, card.vocab_size, grid.pipeline.size)[grid.pipeline.rank]
    model = build_on(
        grid.device, dtype, partial(Transformer, card.model, card.vocab_size, grid.tensor, layers, grid.backend)
    )
    for name, parameter in model.requires_grad_(False).named_parameters():
        start, real = placement_of(parameter).clip(parameter.view(-1))
        fill(real, start, partial(folder.weights.read, name))
    if model.word_positions:
        model.word_positions.use(word_marks(folder.tokenizer_file, card.labels))
    _pack_for_decoding(model)
    return Inference(model, grid, AttentionBuilder.best(card.model, grid.backend, dtype))


def _pack_for_decoding(model: Transformer) -> None:
    for module in model.decoder.modules():
        if isinstance(module, Matrix):
            module.pack()
            del module.weight
    if "output" in model.roles:
        model.vocabulary("output").pack()
