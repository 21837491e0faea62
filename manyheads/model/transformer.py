"""The whole model, or the slice of its layers that one pipeline stage holds.

Layers are numbered through the encoder, then the decoder; the output projection is the last. Either stack may have
none. An embedding goes with the layer after it. Parameter names do not depend on the slice.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from manyheads.backends.generic import GENERIC, Backend
from manyheads.config.schema import ModelConfig
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.batch import Batch, Tokens
from manyheads.model.costs import crossing, final_norms, matrix_rows, position_roles, vocabulary_roles
from manyheads.model.dropout import Dropout
from manyheads.model.layers import DecoderLayer, EncoderLayer, Layer
from manyheads.model.loss import summed_loss
from manyheads.model.norms import new_norm
from manyheads.model.positions import WordPositions, new_positions
from manyheads.parallel.grid import Group
from manyheads.parallel.parameters import ALONE
from manyheads.parallel.tensor import VocabParallelEmbedding, look_up


def tied_parameters(config: ModelConfig, stages: Sequence[range]) -> dict[str, list[int]]:
    """Each parameter that several layers use, with the stages that hold it."""
    tied: dict[str, list[int]] = defaultdict(list)
    for stage, layers in enumerate(stages):
        for name in {"shared", "labels"}.intersection(map(config.matrix_of, vocabulary_roles(config, layers))):
            tied[f"embeddings.{name}.weight"].append(stage)
        for side in position_roles(config, layers) if config.positions == "relative" else ():
            tied[f"positions.{side}.weight"].append(stage)
    return dict(sorted(tied.items()))


class Transformer(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        group: Group = ALONE,
        layers: range | None = None,
        backend: Backend = GENERIC,
    ) -> None:
        super().__init__()
        self.config, self.vocab_size, self.outputs = config, vocab_size, config.labels or vocab_size
        self._dropouts = {role: Dropout(config.dropout, role, backend) for role in ("source", "target")}
        self.layers = layers = layers or range(config.depth)
        self.roles = vocabulary_roles(config, layers)
        seam = config.encoder_layers
        matrices = matrix_rows(config, vocab_size, layers).items()
        self.embeddings = nn.ModuleDict(
            {name: VocabParallelEmbedding(rows, config.d_model, group, backend) for name, rows in matrices}
        )
        sides = position_roles(config, layers)
        self.positions = nn.ModuleDict({side: new_positions(config, group, causal=side == "target") for side in sides})
        self.word_positions = WordPositions(config) if config.word_positions else None
        self.encoder = nn.ModuleDict(
            {str(n): EncoderLayer(config, group, backend, f"encoder.{n}") for n in layers if n < seam}
        )
        decoder_numbers = [n - seam for n in layers if seam <= n < config.depth - 1]
        self.decoder = nn.ModuleDict(
            {str(n): DecoderLayer(config, group, backend, f"decoder.{n}") for n in decoder_numbers}
        )
        # Pre-norm leaves each stack's output unnormalised.
        self.encoder_norm, self.decoder_norm = (
            new_norm(config, backend) if is_here else None for is_here in final_norms(config, layers)
        )

    def forward(self, batch: Batch, carried: Tensor | None = None, read_out: Callable | None = None) -> Tensor:
        """The summed loss, or else `read_out(output matrix, [labels, d_model])`.

        Before the last stage, what is carried to the next: [carried tokens, d_model].
        """
        memory, x = self._unpack(carried, batch)
        if batch.encoder_sdpa:
            memory = self.encode(batch.source, batch.encoder_sdpa, memory)
        if batch.decoder_sdpa:
            x = self.embed("target", batch.target) if "target" in self.roles else x
            target = self.locate("target", batch.target, batch.decoder_sdpa.ahead)
            for layer in self.decoder.values():
                x = layer(x, memory, target, batch)
        if "output" not in self.roles:
            parts = zip((memory, x), self.crossing(self.layers.stop), strict=True)
            return torch.cat([part for part, crosses in parts if crosses])
        x = batch.pooling(memory) if batch.pooling else x
        if read_out:
            return self.project(read_out, x)
        return self.project(summed_loss, x, batch.labels, batch.objective, batch.tally) * (not batch.is_dummy)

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

    def locate(self, side: str, tokens: Tokens, ahead: Callable[[], Tensor]) -> Tokens:
        """The tokens with what this stage's self-attention needs to know of their positions."""
        if side in self.positions and self.config.positions == "rotary":
            return replace(tokens, rotation=self.positions[side](tokens.positions))
        if side in self.positions and self.config.positions == "relative":
            return replace(tokens, bias=self.positions[side](ahead()))
        return tokens

    def encode(self, source: Tokens, spans: AttentionBackend, x: Tensor | None = None) -> Tensor:
        """Run this stage's part of the encoder, if any, on `x` from the stage before: [source tokens, d_model]."""
        x = self.embed("source", source) if "source" in self.roles else cast(Tensor, x)
        source = self.locate("source", source, spans.ahead)
        for layer in self.encoder.values():
            x = layer(x, source, spans)
        return self.encoder_norm(x) if self.encoder_norm else x

    def project(self, use: Any, x: Tensor, *arguments: Any) -> Tensor:
        """Hand the last stack's output and the output matrix to `use`."""
        x = self.decoder_norm(x) if self.decoder_norm else x
        return self.vocabulary("output")(
            use, x * self.config.d_model**-0.5 if self.config.scale_output else x, *arguments
        )

    def crossing(self, cut: int) -> tuple[bool, bool]:
        return crossing(self.config, cut)

    def carried_tokens(self, batch: Batch) -> list[int]:
        """The source and target tokens in what this stage is handed."""
        source, target = self.crossing(self.layers.start)
        return [len(batch.source.ids) * source, len(batch.target.ids) * target]

    def carried_shape(self, batch: Batch) -> tuple[int, int]:
        return sum(self.carried_tokens(batch)), self.config.d_model

    def _unpack(self, carried: Tensor | None, batch: Batch) -> tuple[Any, ...]:
        """Copies, since a compiled layer tells a view from the tensors that the layers after it get."""
        return (None, None) if carried is None else tuple(map(torch.clone, carried.split(self.carried_tokens(batch))))

    def vocabulary(self, role: str) -> VocabParallelEmbedding:
        return cast(VocabParallelEmbedding, self.embeddings[self.config.matrix_of(role)])

    def blocks(self) -> list[Layer]:
        return cast(list[Layer], [*self.encoder.values(), *self.decoder.values()])
