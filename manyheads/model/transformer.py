"""The whole model, or the slice of its layers that one pipeline stage holds.

Layers are numbered through the encoder, then the decoder; the output projection is the last. An embedding goes
with the layer after it. Parameter names do not depend on the slice.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from manyheads.config.schema import ModelConfig
from manyheads.model.batch import Batch, Tokens
from manyheads.model.compiling import compiled
from manyheads.model.costs import position_roles, vocabulary_roles
from manyheads.model.dropout import Place, dropout
from manyheads.model.layers import DecoderLayer, EncoderLayer
from manyheads.model.loss import label_log_probabilities, summed_loss
from manyheads.model.norms import NORMS
from manyheads.model.positions import new_positions
from manyheads.model.spans import Spans
from manyheads.parallel.grid import Group
from manyheads.parallel.parameters import ALONE
from manyheads.parallel.tensor import SplitVocabulary, look_up


def tied_parameters(config: ModelConfig, stages: Sequence[range]) -> dict[str, list[int]]:
    """Each parameter that several layers use, with the stages that hold it."""
    tied = {}
    if config.tie_embeddings:
        tied["embeddings.shared.weight"] = [
            n for n, layers in enumerate(stages) if "shared" in map(config.matrix_of, vocabulary_roles(config, layers))
        ]
    for side in ("source", "target") if config.positions == "relative" else ():
        tied[f"positions.{side}.weight"] = [
            n for n, layers in enumerate(stages) if side in position_roles(config, layers)
        ]
    return tied


class Transformer(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        group: Group = ALONE,
        layers: range | None = None,
        recompute: bool = False,
        compile_layers: bool = False,
    ) -> None:
        super().__init__()
        self.config, self.vocab_size, self.recompute, self.compile_layers = (
            config,
            vocab_size,
            recompute,
            compile_layers,
        )
        self._places = {role: Place(role) for role in ("source", "target")}
        self.layers = layers = layers or range(config.depth)
        self.roles = vocabulary_roles(config, layers)
        seam = config.encoder_layers
        matrices = dict.fromkeys(map(config.matrix_of, self.roles))
        self.embeddings = nn.ModuleDict({name: SplitVocabulary(vocab_size, config.d_model, group) for name in matrices})
        sides = position_roles(config, layers)
        self.positions = nn.ModuleDict({side: new_positions(config, group, causal=side == "target") for side in sides})
        self.encoder = nn.ModuleDict({str(n): EncoderLayer(config, group, f"encoder.{n}") for n in layers if n < seam})
        decoder_numbers = [n - seam for n in layers if seam <= n < config.depth - 1]
        self.decoder = nn.ModuleDict({str(n): DecoderLayer(config, group, f"decoder.{n}") for n in decoder_numbers})
        # Pre-norm leaves each stack's output unnormalised.
        self.encoder_norm = (
            NORMS[config.norm_type](config.d_model) if config.norm == "pre" and seam - 1 in layers else None
        )
        self.decoder_norm = (
            NORMS[config.norm_type](config.d_model) if config.norm == "pre" and "output" in self.roles else None
        )

    def forward(self, batch: Batch, carried: Tensor | None = None, by_token: bool = False) -> Tensor:
        """The summed loss, or each label's log-probability.

        Before the last stage, what is carried to the next: [carried tokens, d_model].
        """
        memory, x = self._unpack(carried, batch)
        memory = self.encode(batch.source, batch.encoder_spans, memory)
        if "target" in self.roles:
            x = self.embed("target", batch.target)
        target = self.locate("target", batch.target, batch.decoder_spans.width)
        for layer in self.decoder.values():
            x = self._run(layer, x, memory, target, batch)
        if "output" in self.roles and by_token:
            return self.project(label_log_probabilities, x, batch.labels)
        if "output" in self.roles:
            return self.project(summed_loss, x, batch.labels, batch.objective, batch.tally) * (not batch.is_filler)
        return torch.cat(
            [part for part, crosses in zip((memory, x), self.crossing(self.layers.stop), strict=True) if crosses]
        )

    def embed(self, role: str, tokens: Tokens) -> Tensor:
        """[tokens] -> [tokens, d_model]"""
        words = self.vocabulary(role)(look_up, tokens.ids)
        scale = math.sqrt(self.config.d_model) if self.config.scale_embeddings else 1
        if self.config.positions in ("sinusoidal", "learned"):
            x = self.positions[role](tokens.positions).to(words.dtype).add(words, alpha=scale)
        else:
            x = words * scale
        return dropout(x, self.config.dropout, tokens, self._places[role])

    def locate(self, side: str, tokens: Tokens, keys: int, first_query: int = 0) -> Tokens:
        """The tokens with what this stage's self-attention needs to know of their positions."""
        if side in self.positions and self.config.positions == "rotary":
            return replace(tokens, rotation=self.positions[side](tokens.positions))
        if side in self.positions and self.config.positions == "relative":
            return replace(tokens, bias=self.positions[side](first_query, keys))
        return tokens

    def encode(self, source: Tokens, spans: Spans, x: Tensor | None = None) -> Tensor:
        """Run this stage's part of the encoder, if any, on `x` from the stage before: [source tokens, d_model]."""
        x = self.embed("source", source) if "source" in self.roles else cast(Tensor, x)
        source = self.locate("source", source, spans.width)
        for layer in self.encoder.values():
            x = self._run(layer, x, source, spans)
        return self.encoder_norm(x) if self.encoder_norm else x

    def project(self, use: Any, x: Tensor, *arguments: Any) -> Tensor:
        """Hand the decoder's output and the output matrix to `use`."""
        x = self.decoder_norm(x) if self.decoder_norm else x
        return self.vocabulary("output")(
            use, x * self.config.d_model**-0.5 if self.config.scale_output else x, *arguments
        )

    def crossing(self, cut: int) -> tuple[bool, bool]:
        """Whether the source side and the target side cross a cut just before layer `cut`."""
        return 0 < cut < self.config.depth - 1, self.config.encoder_layers < cut < self.config.depth

    def carried_tokens(self, batch: Batch) -> list[int]:
        """The source and target tokens in what this stage is handed."""
        source, target = self.crossing(self.layers.start)
        return [len(batch.source.ids) * source, len(batch.target.ids) * target]

    def _unpack(self, carried: Tensor | None, batch: Batch) -> tuple[Any, ...]:
        return (None, None) if carried is None else carried.split(self.carried_tokens(batch))

    def vocabulary(self, role: str) -> SplitVocabulary:
        return cast(SplitVocabulary, self.embeddings[self.config.matrix_of(role)])

    def _run(self, layer: nn.Module, *arguments: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return layer(*arguments)
        run = partial(compiled(type(layer).forward), layer) if self.compile_layers else layer
        if self.recompute:
            return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
        return run(*arguments)
