"""Where the last encoder and decoder layers look in one pair, and its picture."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from manyheads.data.examples import Examples
from manyheads.data.loader.stream import MicroBatch
from manyheads.data.tokenizers.base import Tokenizer
from manyheads.model.attention.padding import for_each_query
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.inference import Inference

_MOST_TOKENS = 40


class AttentionMap(NamedTuple):
    """One layer's attention weights in one pair, with the pieces that label its rows and columns."""

    weights: np.ndarray  # [queries, keys]: the mean over heads
    queries: list[str]
    keys: list[str]


@dataclass
class _Recorder:
    """A stand-in for one sentence's attention backend, which keeps the weights of the last layer that used it."""

    sdpa: AttentionBackend
    causal: bool
    weights: list[np.ndarray] = field(default_factory=list)

    def distances(self) -> Tensor:
        return self.sdpa.distances()

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        keys, values = for_each_query(queries, keys, values)
        scores = torch.einsum("qhd,khd->hqk", queries.float(), keys.float()) / queries.shape[-1] ** 0.5
        if bias is not None:
            scores += bias[:, : len(queries), : len(keys)]
        if self.causal:
            scores += torch.full_like(scores, -torch.inf).triu(1)
        self.weights = [scores.softmax(-1).mean(0).cpu().numpy()]
        return self.sdpa(queries, keys, values, dropout, bias)


def attention_maps(inference: Inference, tokenizer: Tokenizer, source: str, target: str) -> dict[str, AttentionMap]:
    """Run one pair, and return the last layer's "encoder", "decoder" and "cross" maps. Every rank must call this."""
    config = inference.model.config
    windows = [layer.window for layer in config.layers if layer.window]
    most_tokens = min(_MOST_TOKENS, config.max_positions - 1, *windows) + 1  # so each token may see all
    batch = inference.batch(MicroBatch(Examples.from_pairs([(source, target)], tokenizer, most_tokens)))
    recorders: dict[str, Any] = {
        "encoder": _Recorder(next(iter(batch.encoder_sdpa.values())), causal=False),
        "decoder": _Recorder(next(iter(batch.decoder_sdpa.values())), causal=True),
        "cross": _Recorder(cast(AttentionBackend, batch.cross_sdpa), causal=False),
    }
    recorded = replace(
        batch,
        encoder_sdpa=dict.fromkeys(batch.encoder_sdpa, recorders["encoder"]),
        decoder_sdpa=dict.fromkeys(batch.decoder_sdpa, recorders["decoder"]),
        cross_sdpa=recorders["cross"],
    )
    inference.loss(recorded)
    source_pieces = tokenizer.pieces(batch.source.ids.tolist())
    input_pieces = tokenizer.pieces(batch.target.ids.tolist())
    label_pieces = tokenizer.pieces(batch.labels.tolist())
    axes = {
        "encoder": (source_pieces, source_pieces),
        "decoder": (label_pieces, input_pieces),
        "cross": (label_pieces, source_pieces),
    }
    grid = inference.grid
    maps = {}
    for kind, (queries, keys) in axes.items():
        by_stage = grid.pipeline.gather(recorders[kind].weights)
        last_of_each_stage = [weights for stage in by_stage for weights in stage]
        if last_of_each_stage:  # a user's attention may have none
            mean = np.mean(grid.tensor.gather(last_of_each_stage[-1]), axis=0)
            maps[kind] = AttentionMap(mean, queries, keys)
    return maps


def draw(attention: AttentionMap) -> np.ndarray:
    """Return a heat map of the weights as an RGB picture, of shape [height, width, 3]."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1.6 + 0.22 * len(attention.keys), 1.6 + 0.22 * len(attention.queries)), layout="tight")
    axes = figure.subplots()
    axes.imshow(attention.weights, cmap="Blues", vmin=0)
    axes.set_xticks(range(len(attention.keys)), attention.keys, rotation=90, parse_math=False)
    axes.set_yticks(range(len(attention.queries)), attention.queries, parse_math=False)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore"):  # one for each character that the font lacks
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[:, :, :3]
