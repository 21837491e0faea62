"""A model folder to this rank's part of a model that is ready to decode."""

from functools import partial

import torch

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.data.tasks.sequences import word_marks
from manyheads.model.costs import pipeline_stages
from manyheads.model.inference import Inference
from manyheads.model.spans import SpanBuilder
from manyheads.model.transformer import Transformer
from manyheads.parallel.grid import Grid
from manyheads.parallel.parameters import fill, placement_of
from manyheads.parallel.precision import DTYPES, choose_precision
from manyheads.parallel.tensor import Matrix
from manyheads.parallel.watchdog import beat


def load_for_inference(folder: ModelFolder, grid: Grid, precision: str = "auto") -> Inference:
    card = folder.card
    dtype = DTYPES[choose_precision(precision, grid.device)]
    folder.weights.verify(grid.world.rank, grid.world.size, beat)
    layers = pipeline_stages(card.model, card.vocab_size, grid.pipeline.size)[grid.pipeline.rank]
    with torch.device("meta"):
        model = Transformer(card.model, card.vocab_size, grid.tensor, layers)
    for name, parameter in model.named_parameters():
        values = torch.zeros(parameter.shape, dtype=dtype, device=grid.device)
        start, real = placement_of(parameter).clip(values.view(-1))
        fill(real, start, partial(folder.weights.read, name))
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(values, requires_grad=False))
    if model.word_positions:
        model.word_positions.use(word_marks(folder.tokenizer_file, card.labels))
    if grid.device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        _pack_for_decoding(model)
    return Inference(model, grid, SpanBuilder.best(card.model, grid.device, dtype))


def _pack_for_decoding(model: Transformer) -> None:
    for module in model.decoder.modules():
        if isinstance(module, Matrix):
            module.pack()
            del module.weight
    if "output" in model.roles:
        model.vocabulary("output").pack()
