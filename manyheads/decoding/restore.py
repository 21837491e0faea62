"""A model folder to this rank's part of a model that is ready to decode."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.model.attention.multi_head import CrossAttention, MultiHeadAttention
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.description import describe
from manyheads.model.feed_forward.dense import Dense
from manyheads.model.inference import Inference
from manyheads.model.positions import WordMarks
from manyheads.model.replayed_steps import DecodingGraphs
from manyheads.model.transformer import Transformer
from manyheads.parallel.experts import ExpertLinear
from manyheads.parallel.grid import Grid
from manyheads.parallel.parameters import ALONE, fill, materialize, placement_of
from manyheads.parallel.tensor import Matrix
from manyheads.parallel.watchdog import beat


def load_for_inference(folder: ModelFolder, grid: Grid, precision: str, word_marks: WordMarks | None) -> Inference:
    """Load the model with its weights laid out for decoding."""
    if precision == "auto" and folder.precision == "fp32":  # it has not learnt to bear the rounding of 16 bits
        precision = "fp32"
    inference = load_whole(folder, replace(grid, backend=grid.backend.for_decoding()), precision, word_marks)
    _fix_weights(inference.model, Matrix.round_to_int8 if precision == "int8" else Matrix.pack)
    return inference


def load_whole(folder: ModelFolder, grid: Grid, precision: str, word_marks: WordMarks | None) -> Inference:
    """Load the model with its weights as they are in training. Another thread checks their files meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        checking = pool.submit(folder.weights.verify, grid.world.rank, grid.world.size, beat)
        try:
            return _load(folder, grid, precision, word_marks)
        finally:
            checking.result()  # damage is the cause to name, if the loading has failed too


def _load(folder: ModelFolder, grid: Grid, precision: str, word_marks: WordMarks | None) -> Inference:
    card = folder.card
    dtype = grid.backend.decoding_dtype(precision)
    layers = describe(card.model, card.vocab_size).stages(grid.pipeline.size)[grid.pipeline.rank]
    model = Transformer(card.model, card.vocab_size, grid.tensor, [layers], grid.backend, word_marks)
    materialize(model, grid.device, dtype).eval()
    for name, parameter in model.requires_grad_(False).named_parameters():
        start, real = placement_of(parameter).clip(parameter.view(-1))
        fill(real, start, partial(folder.merged.read, name))
    attention = AttentionBuilder.best(card.model, grid.backend, dtype)
    return Inference(model, grid, attention, graphs=DecodingGraphs.of(card.model, grid, ALONE))


def _fix_weights(model: Transformer, fix: Callable[[Matrix], None]) -> None:
    """Do it for the output matrix, and for the sublayers that are ours: a user's may read its weights itself."""
    for module in model.modules():
        if isinstance(module, ExpertLinear):
            module.pack()
            del module.weight
        elif type(module) in (MultiHeadAttention, CrossAttention, Dense):
            for matrix in module.children():
                if isinstance(matrix, Matrix):
                    fix(matrix)
                    del matrix.weight
    if "output" in model.roles:
        fix(model.vocabulary("output"))
