"""Running a model without gradients, on any layout: the loss of given pairs, and decoding with a cache.

A pipeline's stages hand their work on here, with no engine. Every rank of a model gets the same results.
"""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from manyheads.data.examples import Sentences
from manyheads.model.attention import Past
from manyheads.model.batch import Batch, Tokens
from manyheads.model.layers import DecoderLayer
from manyheads.model.spans import Rows, SpanBuilder
from manyheads.model.transformer import Transformer
from manyheads.parallel.grid import Grid, Group
from manyheads.parallel.parameters import ALONE
from manyheads.parallel.tensor import log_probabilities
from manyheads.parallel.watchdog import beat


@dataclass(frozen=True)
class Inference:
    model: Transformer
    grid: Grid
    spans: SpanBuilder
    lockstep: Group = ALONE  # data ranks that share weights under ZeRO 3, and so must make the same calls

    def loss(self, batch: Batch) -> Tensor:
        """The summed negative log-likelihood on the last stage, and zero on the others."""
        output = self._forward(batch, by_token=False)
        return torch.zeros((), device=self.grid.device) if output is None else output

    def label_log_probabilities(self, batch: Batch) -> Tensor:
        """[target tokens]"""
        if (output := self._forward(batch, by_token=True)) is None:
            output = torch.empty(len(batch.labels), device=self.grid.device)
        return self.grid.pipeline.broadcast_(output, self.grid.pipeline.size - 1)

    @torch.no_grad()
    def _forward(self, batch: Batch, by_token: bool) -> Tensor | None:
        beat()
        tokens = sum(self.model.carried_tokens(batch))
        output = self.model(batch, self.receive(tokens) if tokens else None, by_token)
        if "output" in self.model.roles:
            return output
        self.grid.pipeline.send_on(output)
        return None

    def receive(self, tokens: int) -> Tensor:
        buffer = torch.empty(tokens, self.model.config.d_model, dtype=self.spans.dtype, device=self.grid.device)
        return self.grid.pipeline.receive_(buffer)


class Decoding:
    """A batch of source sentences being translated, one token a step. Call `finish` at the end."""

    @torch.no_grad()
    def __init__(self, inference: Inference, sources: Sentences) -> None:
        self._inference = inference
        model, device = inference.model, inference.grid.device
        self._layers = cast(list[DecoderLayer], list(model.decoder.values()))
        self._pasts = [Past() for _ in self._layers]
        self._time = 0
        self._hypotheses = count = len(sources.lengths)

        memory = inference.receive(len(sources.tokens)) if model.crossing(model.layers.start)[0] else None
        spans = inference.spans.plan(sources.lengths[:, None])(0, 0, False)
        memory = model.encode(Tokens.of(sources, device), spans, memory)
        if model.crossing(model.layers.stop)[0]:
            inference.grid.pipeline.send_on(memory)
        rows = Rows.of(sources.lengths, np.arange(count), np.zeros(count, np.int64), device)
        self._remembered = [layer.cross_attention.remember(memory, rows) for layer in self._layers]

    def keep(self, sentences: Tensor) -> None:
        """Go on with these sentences only."""
        self._remembered = [[tensor[sentences] for tensor in layer] for layer in self._remembered]

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Extend hypothesis `parents[i]` of the last step by `tokens[i]`.

        Returns log-probabilities, [hypotheses, vocabulary]. Every sentence has the same count of hypotheses,
        next to one another.
        """
        self._any_rank_goes_on(True)
        self._hypotheses, self._time = len(tokens), self._time + 1
        return self._advance(tokens, parents, self._time - 1)

    def finish(self) -> None:
        """Keep the ranks in lockstep company until the last of them is done."""
        while self._any_rank_goes_on(False):
            self._pasts = [Past() for _ in self._layers]
            idle = torch.zeros(self._hypotheses, dtype=torch.long, device=self._inference.grid.device)
            self._advance(idle, idle, 0)

    def _any_rank_goes_on(self, this_one: bool) -> bool:
        beat()
        group, device = self._inference.lockstep, self._inference.grid.device
        return bool(group.max_(torch.tensor(int(this_one), device=device))) if group.size > 1 else this_one

    @torch.no_grad()
    def _advance(self, tokens: Tensor, parents: Tensor, time: int) -> Tensor:
        model, pipeline = self._inference.model, self._inference.grid.pipeline
        newest = model.locate("target", Tokens(tokens, torch.full_like(tokens, time)), time + 1, time)
        x: Any = self._inference.receive(len(parents)) if model.crossing(model.layers.start)[1] else None
        if "target" in model.roles:
            x = model.embed("target", newest)
        for layer, past, remembered in zip(self._layers, self._pasts, self._remembered, strict=True):
            x = layer.step(x, newest, past, parents, remembered)
        if model.crossing(model.layers.stop)[1]:
            pipeline.send_on(x)
        if "output" in model.roles:
            scores = model.project(log_probabilities, x)
        else:
            scores = torch.empty(len(parents), model.vocab_size, device=parents.device)
        return pipeline.broadcast_(scores.contiguous(), pipeline.size - 1) if pipeline.size > 1 else scores
