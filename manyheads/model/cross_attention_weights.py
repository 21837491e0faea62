"""Where a model's cross-attention looks as it reads given targets. The kernels keep no weights, so they are redone.

A decoder alone has none, and the attention of its answers' tokens to their prompts' stands for it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from manyheads.config.model import LayerSpec
from manyheads.model.attention.padding import for_each_query
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.batch import Batch
from manyheads.model.inference import Inference

# From a layer, the number of this rank's first head, and those heads' weights in one pair [heads, target, source], to
# what they add to the pair's result.
Reading = Callable[[LayerSpec, int, Tensor], Tensor]


@dataclass
class _Recorder:
    """A stand-in for a batch's backend of cross-attention, which also sums what is read from each layer's weights."""

    batch: Batch
    read: Callable[[LayerSpec, Tensor], Tensor]
    layers: Iterator[LayerSpec]  # of this rank, in the order that they run
    sums: dict[int, Tensor] = field(default_factory=dict)  # by pair

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0) -> Tensor:
        layer = next(self.layers)
        source_lengths, target_lengths = self.batch.examples.lengths.T.tolist()
        all_keys, _ = for_each_query(queries, keys, values)
        pairs = zip(queries.float().split(target_lengths), all_keys.float().split(source_lengths), strict=True)
        for pair, (pair_queries, pair_keys) in enumerate(pairs):
            scores = pair_queries.transpose(0, 1) @ pair_keys.permute(1, 2, 0) / queries.shape[2] ** 0.5
            self.sums[pair] = self.sums.get(pair, 0) + self.read(layer, scores.softmax(2))
        return cast(AttentionBackend, self.batch.cross_sdpa)(queries, keys, values, dropout)


@dataclass
class _PromptRecorder:
    """A stand-in for a decoder's backend of self-attention, which tells a `_Recorder` of its answers and prompts."""

    recorder: _Recorder
    sdpa: AttentionBackend

    def distances(self) -> Tensor:
        return self.sdpa.distances()

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        recorder = self.recorder
        layer = next(recorder.layers)
        lengths = recorder.batch.examples.lengths
        all_keys, _ = for_each_query(queries, keys, values)
        sizes = lengths.sum(axis=1).tolist()
        texts = zip(queries.float().split(sizes), all_keys.float().split(sizes), lengths[:, 0].tolist(), strict=True)
        for pair, (text_queries, text_keys, prompt) in enumerate(texts):
            scores = (
                text_queries[prompt - 1 : -1].transpose(0, 1) @ text_keys.permute(1, 2, 0) / queries.shape[2] ** 0.5
            )
            weights = (scores + torch.full_like(scores, -torch.inf).triu(prompt)).softmax(2)
            recorder.sums[pair] = recorder.sums.get(pair, 0) + recorder.read(layer, weights[..., :prompt])
        return self.sdpa(queries, keys, values, dropout, bias)


def read_cross_attention(inference: Inference, batch: Batch, read: Reading) -> tuple[list[np.ndarray], Tensor]:
    """Run a batch, and return each pair's sum of `read` over all layers and heads, and the labels' log-probabilities.

    Every rank of the model must call this, and gets all the results.
    """
    grid = inference.grid
    first_head = grid.tensor.rank * inference.model.config.heads // grid.tensor.size
    layers = (layer for stage in inference.model.stages for layer in stage.decoder)
    recorder: Any = _Recorder(batch, lambda layer, weights: read(layer, first_head, weights), layers)
    recorded = replace(batch, cross_sdpa=recorder)
    if batch.answers is not None:
        by_window = {window: _PromptRecorder(recorder, sdpa) for window, sdpa in batch.decoder_sdpa.items()}
        recorded = replace(batch, decoder_sdpa=dict(by_window))
    log_probabilities = inference.label_log_probabilities(recorded)
    own = [total.cpu().numpy() for total in recorder.sums.values()]
    of_ranks = [sums for stage in grid.pipeline.gather(grid.tensor.gather(own)) for sums in stage if sums]
    return [np.sum(of_pair, axis=0) for of_pair in zip(*of_ranks, strict=True)], log_probabilities
