"""A model folder to this rank's part of a model that is ready to decode."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.resolved import ModelSpec
from manyheads.model.attention.guided import GuidedCrossAttention
from manyheads.model.attention.multi_head import CrossAttention, MultiHeadAttention
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.description import describe
from manyheads.model.feed_forward.dense import Dense
from manyheads.model.inference import Inference
from manyheads.model.replayed_steps import DecodingGraphs
from manyheads.model.transformer import Transformer
from manyheads.parallel.experts import ExpertLinear
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import ALONE
from manyheads.parallel.parameters import fill, materialize, placement_of
from manyheads.parallel.tensor import Matrix
from manyheads.parallel.watchdog import beat


def load_for_inference(folder: ModelFolder, spec: ModelSpec, grid: Grid, precision: str) -> Inference:
    """Load the model with its weights laid out for decoding. `spec` is its card's, as its task resolves it."""
    if precision == "auto" and folder.precision == "fp32":  # it has not learnt to bear the rounding of 16 bits
        precision = "fp32"
    inference = load_whole(folder, spec, replace(grid, backend=grid.backend.for_decoding()), precision)
    _fix_weights(inference.model, Matrix.round_to_int8 if precision == "int8" else Matrix.pack)
    return inference


def load_whole(folder: ModelFolder, spec: ModelSpec, grid: Grid, precision: str) -> Inference:
    """Load the model with its weights as they are in training. Another thread checks their files meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        checking = pool.submit(folder.weights.verify, grid.world.rank, grid.world.size, beat)
        try:
            return _load(folder, spec, grid, precision)
        finally:
            checking.result()  # damage is the cause to name, if the loading has failed too


def _load(folder: ModelFolder, spec: ModelSpec, grid: Grid, precision: str) -> Inference:
    """Build this rank's stage of the model, and fill it with the folder's weights."""
    card = folder.card
    dtype = grid.backend.decoding_dtype(precision)
    layers = describe(spec, card.vocab_size).stages(grid.pipeline.size)[grid.pipeline.rank]
    model = Transformer(spec, card.vocab_size, grid.tensor, [layers], grid.backend)
    materialize(model, grid.device, dtype).eval()
    for name, parameter in model.requires_grad_(False).named_parameters():
        start, real = placement_of(parameter).clip(parameter.view(-1))
        fill(real, start, partial(folder.merged.read, name))
    attention = AttentionBuilder.best(spec, grid.backend, dtype)
    return Inference(model, grid, attention, graphs=DecodingGraphs.of(spec, grid, ALONE))


def _fix_weights(model: Transformer, fix: Callable[[Matrix], None]) -> None:
    """Lay the weights out for decoding, by `fix`, and free the layers' ordinary copies. Experts are always packed.

    It does so for the output matrix, and for the sublayers that are ours: a user's may read its weights itself.
    """
    for module in model.modules():
        if isinstance(module, ExpertLinear):
            module.pack()
            del module.weight
        elif type(module) in (MultiHeadAttention, CrossAttention, GuidedCrossAttention, Dense):
            for matrix in module.children():
                if isinstance(matrix, Matrix):
                    fix(matrix)
                    del matrix.weight
    if "output" in model.roles:
        fix(model.vocabulary("output"))
