"""The whole model, or the stages of it that one rank of a pipeline holds.

`structure.py` says which parts those are. Parameter names do not depend on the stages.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from operator import mul
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from manyheads.backends.generic import GENERIC, Backend
from manyheads.config.schema import Config, ModelConfig
from manyheads.errors import UserError
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.aux_losses import AuxLoss
from manyheads.model.batch import Batch, Tokens
from manyheads.model.dropout import Dropout
from manyheads.model.layers import Layer
from manyheads.model.losses.base import Output
from manyheads.model.norms import new_norm
from manyheads.model.positions import WordMarks, WordPositions, new_positions
from manyheads.model.reversible import ReversibleLayer
from manyheads.model.static_batch import StaticBatch
from manyheads.model.structure import Stage, parts_of
from manyheads.model.transforms import TRANSFORMS
from manyheads.parallel.grid import Grid, Group
from manyheads.parallel.parameters import ALONE
from manyheads.parallel.sequence import shard_of, whole_of
from manyheads.parallel.tensor import Matrix, VocabParallelEmbedding, look_up


class Transformer(nn.Module):
    """Its parameters are on the meta device until `materialize` gives them memory."""

    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        group: Group = ALONE,
        stages: Sequence[range] = (),
        backend: Backend = GENERIC,
        word_marks: WordMarks | None = None,
        experts: Group | None = None,
        splits_sequence: bool = False,
    ) -> None:
        super().__init__()
        self.config, self.vocab_size, self.outputs = config, vocab_size, config.labels or vocab_size
        self._dropouts = {role: Dropout(config.dropout, role, backend) for role in ("source", "target")}
        stages, self.sequence = stages or [range(config.depth)], group if splits_sequence else ALONE
        self.stages = [Stage.of(config, layers) for layers in stages]
        self.roles = [role for stage in self.stages for role in stage.roles]
        self.word_positions = WordPositions(config, word_marks) if config.word_positions else None
        self.embeddings, self.positions, self.encoder, self.decoder = (nn.ModuleDict() for _ in range(4))
        self.transform = nn.ModuleDict()
        self.encoder_norm: nn.Module | None = None
        self.decoder_norm: nn.Module | None = None
        layer = ReversibleLayer if config.reversible else Layer
        for part in parts_of(config, chain(*stages)):
            match part.split("."):
                case ["embeddings", name]:
                    self.embeddings[name] = self._new_vocabulary(name, group, backend)
                case ["transform", kind]:
                    self.transform[kind] = TRANSFORMS[kind](config, backend)
                case ["positions", side]:
                    self.positions[side] = new_positions(config, group, causal=side == "target")
                case [stack, number]:
                    getattr(self, stack)[number] = layer(part, config, group, backend, experts or group, self.sequence)
                case [norm]:
                    setattr(self, norm, new_norm(config, backend))

    def _new_vocabulary(self, name: str, group: Group, backend: Backend) -> VocabParallelEmbedding:
        config = self.config
        has_bias = config.output_bias and name == config.matrix_of("output") and "output" in self.roles
        # Marian starts from zeros, which transformers keeps as the padding's row. So that row must not learn.
        is_start = config.start_token == "pad" and name == config.matrix_of("target") != "labels"
        rows = config.labels if name == "labels" else self.vocab_size
        return VocabParallelEmbedding(rows, config.d_model, group, backend, has_bias, fixed_rows=int(is_start))

    @classmethod
    def for_training(
        cls, config: Config, vocab_size: int, grid: Grid, stages: Sequence[range], word_marks: WordMarks | None = None
    ) -> Self:
        parallel, numbers = config.parallel, sorted(chain(*stages))
        model = cls(
            config.model, vocab_size, grid.tensor, stages, grid.backend, word_marks, grid.experts, parallel.sequence
        )
        linear = grid.backend.fp8_linear() if config.train.fp8 else None
        for number, layer in zip(numbers, model.blocks(), strict=False):
            layer.recomputes = parallel.activation_checkpointing or number in parallel.recomputed
            for matrix in (module for module in layer.modules() if isinstance(module, Matrix)):
                matrix.in_training = linear
        return model

    def forward(
        self, batch: Batch, carried: Tensor | None = None, read_out: Callable | None = None, virtual_stage: int = 0
    ) -> Tensor:
        """This micro-batch's share of the step's loss, or else `read_out(output matrix, [labels, d_model])`.

        Before the last stage, what is carried to the next: [carried tokens, d_model]. `virtual_stage` is which of this
        rank's stages to run.
        """
        stage = self.stages[virtual_stage]
        memory, x = _unpacked(carried, batch, stage)
        if batch.encoder_sdpa:
            memory = self.encode(stage, batch.source, batch.encoder_sdpa, memory)
        if sdpa := batch.decoder_sdpa:
            x = self.decode(stage, batch.target, x, sdpa.distances, lambda _: (sdpa, batch.cross_sdpa, memory))
        if "output" not in stage.roles:
            return torch.cat(list(compress((memory, x), stage.gives)))
        x = batch.pooling(memory) if batch.pooling else x
        return self.project(read_out or partial(_share_of_loss, batch), x)

    def encode(self, stage: Stage, source: Tokens, sdpa: AttentionBackend, x: Tensor | None) -> Tensor:
        """Run the stage's part of the encoder, if any, on `x` from the stage before: [source tokens, d_model]."""
        x = self.embed("source", source) if "source" in stage.roles else cast(Tensor, x)
        if stage.encoder:
            layers = [(self.encoder[number], (sdpa,)) for number in stage.encoder]
            x = self._through(layers, x, self._located("source", source, sdpa.distances))
        return self.encoder_norm(x) if self.encoder_norm and stage.ends_encoder else x

    def decode(
        self, stage: Stage, target: Tokens, x: Tensor | None, distances: Callable, context: Callable[[int], tuple]
    ) -> Tensor:
        """The same for the decoder. `context` gives a layer's two attention backends and the encoder's output."""
        x = self.embed("target", target) if "target" in stage.roles else cast(Tensor, x)
        if stage.decoder:
            layers = [(self.decoder[number], context(int(number))) for number in stage.decoder]
            x = self._through(layers, x, self._located("target", target, distances))
        return x

    def _through(self, layers: list[tuple[nn.Module, Any]], x: Tensor, tokens: Tokens) -> Tensor:
        """Between stages, a token with two streams has two rows."""
        dtype, width = x.dtype, self.config.d_model
        x = shard_of(x.view(tokens.count, -1) if len(x) > tokens.count else x, self.sequence)
        for layer, context in layers:
            x = layer(x, tokens, *context)
        x = whole_of(x.to(dtype), self.sequence, tokens.count)
        return x.reshape(-1, width) if x.shape[1] > width else x

    def embed(self, role: str, tokens: Tokens) -> Tensor:
        """[tokens] -> [tokens, d_model]"""
        words = self.vocabulary(role)(look_up, tokens.ids)
        scale = math.sqrt(self.config.d_model) if self.config.scale_embeddings else 1
        if self.config.positions in ("sinusoidal", "learned"):
            # Not `add` with an alpha, which in 16 bits rounds a tensor's last values in another way than the rest.
            x = self.positions[role](tokens.positions, tokens.ids).to(words.dtype) + words * scale
        else:
            x = words * scale
        if counter := self.word_positions:
            numbers = counter.count(role, tokens.ids, tokens.positions) if tokens.words is None else tokens.words
            x = x + counter.sinusoids(numbers).to(x.dtype)
        x = self.get_submodule(f"{role}_norm")(x) if self.config.embedding_norm else x
        return self._dropouts[role](x, tokens.noise)

    def _located(self, side: str, tokens: Tokens, distances: Callable[[], Tensor]) -> Tokens:
        """The tokens with what the layers need to know of their positions."""
        tokens = replace(tokens, residual_noise=tokens.noise_of_shard(self.sequence), tape=[])
        if self.config.positions == "rotary":
            return replace(tokens, rotation=self.positions[side](tokens.positions))
        if self.config.positions == "relative":
            return replace(tokens, bias=self.positions[side](distances()))
        return tokens

    def project(self, use: Callable, x: Tensor) -> Tensor:
        """Hand the last stack's output and the output matrix to `use`."""
        x = self.decoder_norm(x) if self.decoder_norm else x
        for transform in self.transform.values():
            x = transform(x)
        return self.vocabulary("output")(use, x * self.config.d_model**-0.5 if self.config.scale_output else x)

    def carried_shapes(self, batch: Batch | StaticBatch, virtual_stage: int = 0) -> tuple[tuple[int, int], ...]:
        """Of what a stage is handed, and of what it hands on."""
        stage, counts = self.stages[virtual_stage], batch.token_counts
        return tuple((sum(map(mul, counts, sides)), self.config.d_model) for sides in (stage.takes, stage.gives))

    def set_dropout(self, rate: float) -> None:
        for dropouts in (self._dropouts, *(layer.dropouts for layer in self.blocks())):
            for dropout in dropouts.values():
                dropout.rate = rate

    def vocabulary(self, role: str) -> VocabParallelEmbedding:
        return cast(VocabParallelEmbedding, self.embeddings[self.config.matrix_of(role)])

    def blocks(self) -> list[Layer]:
        return cast(list[Layer], [*self.encoder.values(), *self.decoder.values()])


def _unpacked(carried: Tensor | None, batch: Batch, stage: Stage) -> tuple[Any, ...]:
    """Copies, since a compiled layer tells a view from the tensors that the layers after it get."""
    if carried is None:
        return None, None
    source = batch.source.count * stage.takes[0]
    return tuple(map(torch.clone, carried.split([source, len(carried) - source])))


def _share_of_loss(batch: Batch, vocabulary: VocabParallelEmbedding, x: Tensor) -> Tensor:
    aux_losses: list[AuxLoss] = []
    total = batch.loss(
        Output(x, batch.labels, vocabulary, batch.examples, aux_losses=aux_losses, is_real=batch.target.is_real)
    )
    if total.ndim:
        raise UserError(f"a loss must return one number, its sum over the labels, and this has {list(total.shape)}")
    return batch.sums.add(total * batch.target.share, aux_losses, batch.target.share, "train/{}")
