"""A model folder to this rank's part of a model that is ready to decode."""

from collections.abc import Callable
from functools import partial

from torch import nn

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.model.attention.multi_head import CrossAttention, MultiHeadAttention
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.description import describe
from manyheads.model.feed_forward import Dense
from manyheads.model.inference import Inference
from manyheads.model.positions import WordMarks
from manyheads.model.replayed_steps import DecodingGraphs
from manyheads.model.transformer import Transformer
from manyheads.parallel.grid import Grid
from manyheads.parallel.parameters import ALONE, fill, materialize, placement_of
from manyheads.parallel.tensor import Matrix
from manyheads.parallel.watchdog import beat


def load_for_inference(folder: ModelFolder, grid: Grid, precision: str, word_marks: WordMarks | None) -> Inference:
    inference = load_whole(folder, grid, precision, word_marks)
    model = inference.model
    if precision == "int8":
        _replace_weights(model, [model.encoder, model.decoder], Matrix.round_to_int8)
    else:  # the encoder has many tokens for each matrix, so packing would gain it nothing
        _replace_weights(model, [model.decoder], Matrix.pack)
    return inference


def load_whole(folder: ModelFolder, grid: Grid, precision: str, word_marks: WordMarks | None) -> Inference:
    """With its weights as they are in training."""
    card = folder.card
    dtype = grid.backend.decoding_dtype(precision)
    folder.weights.verify(grid.world.rank, grid.world.size, beat)
    layers = describe(card.model, card.vocab_size).stages(grid.pipeline.size)[grid.pipeline.rank]
    model = Transformer(card.model, card.vocab_size, grid.tensor, [layers], grid.backend, word_marks)
    materialize(model, grid.device, dtype).eval()
    for name, parameter in model.requires_grad_(False).named_parameters():
        start, real = placement_of(parameter).clip(parameter.view(-1))
        fill(real, start, partial(folder.merged.read, name))
    attention = AttentionBuilder.best(card.model, grid.backend, dtype)
    return Inference(model, grid, attention, graphs=DecodingGraphs.of(card.model, grid, ALONE))


def _replace_weights(model: Transformer, stacks: list[nn.Module], replace: Callable[[Matrix], None]) -> None:
    """Do it for the output matrix, and for the sublayers that are ours: a user's may read its weights itself."""
    for stack in stacks:
        for sublayer in stack.modules():
            for matrix in sublayer.children() if type(sublayer) in (MultiHeadAttention, CrossAttention, Dense) else ():
                if isinstance(matrix, Matrix):
                    replace(matrix)
                    del matrix.weight
    if "output" in model.roles:
        replace(model.vocabulary("output"))
