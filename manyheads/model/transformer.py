"""The whole model, or the slice of its layers that one pipeline stage holds.

`structure.py` says which parts those are. Parameter names do not depend on the slice.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor, nn

from manyheads.backends.generic import GENERIC, Backend
from manyheads.config.schema import ModelConfig
from manyheads.errors import UserError
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.batch import Batch, Tokens
from manyheads.model.dropout import Dropout
from manyheads.model.layers import Layer
from manyheads.model.loss import Output
from manyheads.model.norms import new_norm
from manyheads.model.positions import WordMarks, WordPositions, new_positions
from manyheads.model.structure import crossing, parts_of, vocabulary_roles
from manyheads.model.terms import Term
from manyheads.parallel.grid import Group
from manyheads.parallel.parameters import ALONE
from manyheads.parallel.tensor import VocabParallelEmbedding, look_up


class Transformer(nn.Module):
    """Its parameters are on the meta device until `materialize` gives them memory."""

    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        group: Group = ALONE,
        layers: range | None = None,
        backend: Backend = GENERIC,
        word_marks: WordMarks | None = None,
    ) -> None:
        super().__init__()
        self.config, self.vocab_size, self.outputs = config, vocab_size, config.labels or vocab_size
        self._dropouts = {role: Dropout(config.dropout, role, backend) for role in ("source", "target")}
        self.layers = layers = layers or range(config.depth)
        self.roles = vocabulary_roles(config, layers)
        self.word_positions = WordPositions(config, word_marks) if config.word_positions else None
        self.embeddings, self.positions, self.encoder, self.decoder = (nn.ModuleDict() for _ in range(4))
        self.encoder_norm: nn.Module | None = None
        self.decoder_norm: nn.Module | None = None
        for part in parts_of(config, layers):
            match part.split("."):
                case ["embeddings", name]:
                    rows = config.labels if name == "labels" else vocab_size
                    self.embeddings[name] = VocabParallelEmbedding(rows, config.d_model, group, backend)
                case ["positions", side]:
                    self.positions[side] = new_positions(config, group, causal=side == "target")
                case [stack, number]:
                    getattr(self, stack)[number] = Layer(part, config, group, backend)
                case [norm]:
                    setattr(self, norm, new_norm(config, backend))

    def forward(self, batch: Batch, carried: Tensor | None = None, read_out: Callable | None = None) -> Tensor:
        """This micro-batch's share of the step's loss, or else `read_out(output matrix, [labels, d_model])`.

        Before the last stage, what is carried to the next: [carried tokens, d_model].
        """
        memory, x = self._unpack(carried, batch)
        if batch.encoder_sdpa:
            memory = self.encode(batch.source, batch.encoder_sdpa, memory)
        if batch.decoder_sdpa:
            x = self.embed("target", batch.target) if "target" in self.roles else x
            target = self.locate("target", batch.target, batch.decoder_sdpa.distances)
            for layer in self.decoder.values():
                x = layer(x, target, batch.decoder_sdpa, batch.cross_sdpa, memory)
        if "output" not in self.roles:
            return torch.cat(list(compress((memory, x), self.crossing(self.layers.stop))))
        x = batch.pooling(memory) if batch.pooling else x
        return self.project(read_out or partial(_share_of_loss, batch), x)

    def embed(self, role: str, tokens: Tokens) -> Tensor:
        """[tokens] -> [tokens, d_model]"""
        words = self.vocabulary(role)(look_up, tokens.ids)
        scale = math.sqrt(self.config.d_model) if self.config.scale_embeddings else 1
        if self.config.positions in ("sinusoidal", "learned"):
            x = self.positions[role](tokens.positions).to(words.dtype).add(words, alpha=scale)
        else:
            x = words * scale
        if counter := self.word_positions:
            numbers = counter.count(role, tokens.ids, tokens.positions) if tokens.words is None else tokens.words
            x = x + counter.sinusoids(numbers).to(x.dtype)
        return self._dropouts[role](x, tokens)

    def locate(self, side: str, tokens: Tokens, distances: Callable[[], Tensor]) -> Tokens:
        """The tokens with what this stage's self-attention needs to know of their positions."""
        if side in self.positions and self.config.positions == "rotary":
            return replace(tokens, rotation=self.positions[side](tokens.positions))
        if side in self.positions and self.config.positions == "relative":
            return replace(tokens, bias=self.positions[side](distances()))
        return tokens

    def encode(self, source: Tokens, sdpa: AttentionBackend, x: Tensor | None = None) -> Tensor:
        """Run this stage's part of the encoder, if any, on `x` from the stage before: [source tokens, d_model]."""
        x = self.embed("source", source) if "source" in self.roles else cast(Tensor, x)
        source = self.locate("source", source, sdpa.distances)
        for layer in self.encoder.values():
            x = layer(x, source, sdpa)
        return self.encoder_norm(x) if self.encoder_norm else x

    def project(self, use: Callable, x: Tensor) -> Tensor:
        """Hand the last stack's output and the output matrix to `use`."""
        x = self.decoder_norm(x) if self.decoder_norm else x
        return self.vocabulary("output")(use, x * self.config.d_model**-0.5 if self.config.scale_output else x)

    def crossing(self, boundary: int) -> tuple[bool, bool]:
        return crossing(self.config, boundary)

    def carried_tokens(self, batch: Batch) -> list[int]:
        """The source and target tokens in what this stage is handed."""
        source, target = self.crossing(self.layers.start)
        return [batch.source.count if source else 0, batch.target.count if target else 0]

    def carried_shape(self, batch: Batch) -> tuple[int, int]:
        return sum(self.carried_tokens(batch)), self.config.d_model

    def _unpack(self, carried: Tensor | None, batch: Batch) -> tuple[Any, ...]:
        """Copies, since a compiled layer tells a view from the tensors that the layers after it get."""
        return (None, None) if carried is None else tuple(map(torch.clone, carried.split(self.carried_tokens(batch))))

    def vocabulary(self, role: str) -> VocabParallelEmbedding:
        return cast(VocabParallelEmbedding, self.embeddings[self.config.matrix_of(role)])

    def blocks(self) -> list[Layer]:
        return cast(list[Layer], [*self.encoder.values(), *self.decoder.values()])


def _share_of_loss(batch: Batch, vocabulary: VocabParallelEmbedding, x: Tensor) -> Tensor:
    terms: list[Term] = []
    total = batch.loss(Output(x, batch.labels, vocabulary, terms=terms))
    if total.ndim:
        raise UserError(f"a loss must return one number, its sum over the labels, and this has {list(total.shape)}")
    return batch.sums.add(total * batch.target.share, terms, batch.target.share, "train/{}")
