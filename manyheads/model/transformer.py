"""The whole model, or the stages of it that one rank of a pipeline holds.

`structure.py` says which parts those are. Parameter names do not depend on the stages.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from operator import mul
from typing import Any, cast

import torch
from torch import Tensor, nn

from manyheads.backends.generic import GENERIC, Backend
from manyheads.config.model import LayerSpec
from manyheads.config.resolved import ModelSpec
from manyheads.errors import UserError
from manyheads.model.attention.sdpa import ByWindow
from manyheads.model.aux_losses import AuxLoss
from manyheads.model.batch import Batch, Tokens
from manyheads.model.dropout import Dropout
from manyheads.model.layers import Layer
from manyheads.model.losses.base import Output
from manyheads.model.norms import new_norm
from manyheads.model.offloading import Offloading
from manyheads.model.positions.base import Distances, Positions, PositionSite
from manyheads.model.static_batch import StaticBatch
from manyheads.model.structure import SIDES, Stage, parts_of
from manyheads.model.transforms import TRANSFORMS
from manyheads.parallel.experts import ExpertLinear
from manyheads.parallel.group import ALONE, Group
from manyheads.parallel.parameters import marked, outline_of, placement_of
from manyheads.parallel.sequence import shard_of, whole_of
from manyheads.parallel.tensor import Matrix, VocabParallelEmbedding, look_up

Context = Callable[[LayerSpec], tuple]  # a layer's backend of self-attention, and then what cross-attention needs


class Transformer(nn.Module):
    """The model of figure 1 of the paper. Its parameters are on the meta device until `materialize` gives them memory.

    `group` has the ranks of the tensor split, and `experts` those between which experts are divided.
    """

    def __init__(
        self,
        config: ModelSpec,
        vocab_size: int,
        group: Group = ALONE,
        stages: Sequence[range] = (),
        backend: Backend = GENERIC,
        experts: Group | None = None,
        splits_sequence: bool = False,
    ) -> None:
        super().__init__()
        stages = stages or [range(config.depth)]
        self.config = config
        self.vocab_size = vocab_size
        self.outputs = config.labels or vocab_size
        self.sequence = group if splits_sequence else ALONE
        self.stages = [Stage.of(config, layers) for layers in stages]
        self._layer_numbers = stages
        self._backend = backend
        self.roles = [role for stage in self.stages for role in stage.roles]
        self._dropouts = {side: Dropout(config.dropout, side, backend) for side in SIDES.values()}
        self.embeddings = nn.ModuleDict()
        self.positions = nn.ModuleDict()
        self.encoder = nn.ModuleDict()
        self.decoder = nn.ModuleDict()
        self.transform = nn.ModuleDict()
        self.encoder_norm: nn.Module | None = None
        self.decoder_norm: nn.Module | None = None
        specs = {layer.name: layer for layer in config.layers}
        for part in parts_of(config, chain(*stages)):
            match part.split("."):
                case ["embeddings", name]:
                    self.embeddings[name] = self._new_vocabulary(name, group, backend)
                case ["transform", kind]:
                    self.transform[kind] = TRANSFORMS[kind](config, backend)
                case ["positions", name]:
                    self.positions[name] = self._new_positions(name, group)
                case [stack, number]:
                    layer = specs[part].kind.cls(specs[part], config, group, backend, experts or group, self.sequence)
                    getattr(self, stack)[number] = layer
                case [norm]:
                    setattr(self, norm, new_norm(config, backend))

    def _new_vocabulary(self, name: str, group: Group, backend: Backend) -> VocabParallelEmbedding:
        """Build the vocabulary matrix of this name, which may serve as an embedding, as the output, or as both."""
        config = self.config
        has_bias = config.output_bias and name == config.matrix_of("output") and "output" in self.roles
        # Marian starts from zeros, which transformers keeps as the padding's row. So that row must not learn.
        is_start = config.start_token == "pad" and name == config.matrix_of("target") and name != "labels"
        rows = config.labels if name == "labels" else self.vocab_size
        matrix = VocabParallelEmbedding(rows, config.d_model, group, backend, has_bias, fixed_rows=1 if is_start else 0)
        matrix.cap = config.logit_cap
        return matrix

    def _new_positions(self, name: str, group: Group) -> Positions:
        """Build the position encoding of this name, which begins with the side that it serves."""
        side = name.partition("_")[0]
        choice = self.config.position_encodings[name.removeprefix(side)]
        encoding = outline_of(f"positions.{name}", partial(choice.build, PositionSite(side, self.config, group)))
        if encoding.acts_on != "embeddings":  # then each tensor rank applies it to its own heads
            for parameter in encoding.parameters():
                marked(parameter, has_partial_gradient=placement_of(parameter).is_ordinary)
        return encoding

    def recompute(self, numbers: Collection[int]) -> None:
        """Have the layers of these numbers run again in the backward pass, in place of keeping their activations."""
        recomputed = {layer.name for number, layer in enumerate(self.config.layers) if number in numbers}
        for layer in self.blocks():
            layer.recomputes = layer.spec.name in recomputed

    def offload(self, numbers: Collection[int]) -> None:
        """Have the layers of these numbers keep on the host whatever they save for the backward pass."""
        offloaded = {layer.name for number, layer in enumerate(self.config.layers) if number in numbers}
        for layer in self.blocks():
            layer.offloads = layer.spec.name in offloaded

    def defer_gradients(self, virtual_stage: int) -> None:
        """Have the matrices of a stage's layers put off their gradients. The layers can then not be compiled."""
        stage = self.stages[virtual_stage]
        for layer in self.blocks():
            if layer.spec in (*stage.encoder, *stage.decoder):
                layer.compiles = False
                for module in layer.modules():
                    if isinstance(module, Matrix | ExpertLinear):
                        module.defers = True

    def parameters_of(self, virtual_stage: int) -> Iterator[nn.Parameter]:
        """Yield the parameters that one of this rank's stages uses."""
        for part in parts_of(self.config, self._layer_numbers[virtual_stage]):
            yield from self.get_submodule(part).parameters()

    def multiply_in_training_by(self, linear: Callable | None) -> None:
        """Have the layers' matrices use this product while they train, such as one in fp8."""
        for layer in self.blocks():
            for module in layer.modules():
                if isinstance(module, Matrix):
                    module.in_training = linear

    def forward(
        self, batch: Batch, carried: Tensor | None = None, read_out: Callable | None = None, virtual_stage: int = 0
    ) -> Tensor:
        """Run one of this rank's stages on a micro-batch, with what the stage before has `carried` to it.

        The last stage returns the micro-batch's share of the step's loss, or else the result of
        `read_out(output matrix, [labels, d_model])`. The others return what they carry on: [rows, d_model].
        """
        stage = self.stages[virtual_stage]
        memory, x = _unpacked(carried, batch, stage)
        if batch.encoder_sdpa:
            memory = self.encode(stage, batch.source, batch.encoder_sdpa, memory)
        if batch.decoder_sdpa:
            sdpa = batch.decoder_sdpa
            x = self.decode(stage, batch.target, x, lambda layer: (sdpa[layer.window], batch.cross_sdpa, memory))
        if "output" not in stage.roles:
            return torch.cat(list(compress((memory, x), stage.gives)))
        if batch.pooling:
            x = batch.pooling(batch.source.division.gathered(memory))
        if batch.answers is not None:
            x = x.index_select(0, batch.answers)
        return self.project(read_out or partial(_share_of_loss, batch), batch.label_division.gathered(x))

    def encode(self, stage: Stage, source: Tokens, sdpa: ByWindow, x: Tensor | None) -> Tensor:
        """Run this stage's encoder layers, and return their output [source tokens, d_model].

        `x` is the output of the stage before, or None on the first stage, which embeds `source`. A stage without
        encoder layers returns `x` as it is. `sdpa` has the attention backend for each window that layers have.
        """
        x = self._run_stack(stage.encoder, source, x, lambda layer: (sdpa[layer.window],))
        return self.encoder_norm(x) if self.encoder_norm and stage.ends_encoder else x

    def decode(self, stage: Stage, target: Tokens, x: Tensor | None, context: Context) -> Tensor:
        """Run this stage's decoder layers, and return their output [target tokens, d_model].

        `x` is as in `encode`. `context` gives each layer its attention backends and the encoder's output.
        """
        return self._run_stack(stage.decoder, target, x, context)

    def _run_stack(self, layers: list[LayerSpec], tokens: Tokens, x: Tensor | None, context: Context) -> Tensor:
        """Run some layers of one stack, and its embedding if they are its first."""
        if not layers:
            return cast(Tensor, x)
        stack = layers[0].stack
        contexts = [context(layer) for layer in layers]
        if layers[0].number == 0 or x is None:
            x = self.embed(SIDES[stack], tokens, contexts[0][0].distances)
        own = tokens.own()
        tokens = replace(tokens, residual_noise=own.noise_of_shard(self.sequence), shared=[])
        located: dict[int | None, Tokens] = {}  # by window, since a bias is laid out as that window's kernel has it
        for layer, (sdpa, *_) in zip(layers, contexts, strict=True):
            if layer.window not in located:
                located[layer.window] = self._with_positions(SIDES[stack], tokens, sdpa.distances, layer.window).own()

        # Between stages, a token with several streams has a row for each.
        dtype = x.dtype
        if len(x) > own.count:
            x = x.view(own.count, -1)
        x = shard_of(x, self.sequence)
        offloading = Offloading(self._backend, x.device)
        for layer, layer_context in zip(layers, contexts, strict=True):
            module = getattr(self, stack)[str(layer.number)]
            with_positions = located[layer.window]
            if module.offloads and torch.is_grad_enabled():
                staying = (*module.parameters(), *layer_context, with_positions.rotation, with_positions.bias)
                with offloading.of_layer(staying):
                    x = module(x, with_positions, *layer_context)
            else:
                x = module(x, with_positions, *layer_context)
                offloading.finish()
        offloading.finish()
        x = whole_of(cast(Tensor, x).to(dtype), self.sequence, own.count)
        return x.reshape(-1, self.config.d_model) if x.shape[1] > self.config.d_model else x

    def embed(self, side: str, tokens: Tokens, distances: Distances) -> Tensor:
        """Return the input of a stack's first layer (sections 3.4 and 3.5): [tokens] -> [tokens, d_model]."""
        scale = math.sqrt(self.config.d_model) if self.config.scale_embeddings else 1
        own = tokens.own()
        # Not `add` with an alpha, which in 16 bits rounds a tensor's last values in another way than the rest.
        x = self.vocabulary(side)(look_up, own.ids) * scale
        for encoding in self._encodings(side, "embeddings"):
            x = x + tokens.division.own_rows(encoding(tokens, distances)).to(x.dtype)
        if self.config.embedding_norm:
            x = self.get_submodule(f"{side}_norm")(x)
        return self._dropouts[side](x, own.noise)

    def _with_positions(self, side: str, tokens: Tokens, distances: Distances, window: int | None) -> Tokens:
        """Return the tokens with what self-attention needs to know of their positions, in layers with this window."""
        for encoding in self._encodings(side, "queries_and_keys"):
            tokens = replace(tokens, rotation=encoding(replace(tokens, window=window), distances))
        for encoding in self._encodings(side, "scores"):
            tokens = replace(tokens, bias=encoding(replace(tokens, window=window), distances))
        return tokens

    def _encodings(self, side: str, acts_on: str) -> list[Positions]:
        """Return this rank's position encodings of one side and one kind."""
        encodings = [cast(Positions, encoding) for encoding in self.positions.values()]
        return [encoding for encoding in encodings if encoding.site.side == side and encoding.acts_on == acts_on]

    def counted_on(self, counts: Tensor, ids: Tensor) -> Tensor:
        """In decoding, return each hypothesis's `Tokens.counts` once it has gained one of these ids."""
        for encoding in self._encodings("target", "embeddings"):
            counts = encoding.counted_on(counts, ids)
        return counts

    def project(self, use: Callable, x: Tensor) -> Tensor:
        """Hand the output matrix and the last stack's output, [labels, d_model], to `use`, and return its result."""
        if self.decoder_norm:
            x = self.decoder_norm(x)
        for transform in self.transform.values():
            x = transform(x)
        if self.config.scale_output:
            x = x * self.config.d_model**-0.5
        return self.vocabulary("output")(use, x)

    def carried_shapes(self, batch: Batch | StaticBatch, virtual_stage: int = 0) -> tuple[tuple[int, int], ...]:
        """Return the shapes of what a stage is handed, and of what it hands on."""
        stage = self.stages[virtual_stage]
        rows = (sum(map(mul, batch.token_counts, vectors)) for vectors in (stage.takes, stage.gives))
        return tuple((count, self.config.d_model) for count in rows)

    def set_dropout(self, rate: float) -> None:
        """Change the rate of the dropout on the embeddings and on each sublayer's output."""
        for dropouts in (self._dropouts, *(layer.dropouts for layer in self.blocks())):
            for dropout in dropouts.values():
                dropout.rate = rate

    def vocabulary(self, role: str) -> VocabParallelEmbedding:
        """Return the matrix that serves as `source`, `target` or `output`."""
        return cast(VocabParallelEmbedding, self.embeddings[self.config.matrix_of(role)])

    def blocks(self) -> list[Layer]:
        """Return this rank's layers: the encoder's, and then the decoder's."""
        return cast(list[Layer], [*self.encoder.values(), *self.decoder.values()])


def _unpacked(carried: Tensor | None, batch: Batch, stage: Stage) -> tuple[Any, ...]:
    """Divide what a stage is handed into the source's rows and the target's.

    They are copies, since a compiled layer tells a view from the tensors that the layers after it get.
    """
    if carried is None:
        return None, None
    source_rows = batch.source.own_count * stage.takes[0]
    return tuple(map(torch.clone, carried.split([source_rows, len(carried) - source_rows])))


def _share_of_loss(batch: Batch, vocabulary: VocabParallelEmbedding, x: Tensor) -> Tensor:
    """Return the micro-batch's share of the step's loss, from the last stack's output `x` [labels, d_model]."""
    aux_losses: list[AuxLoss] = []
    has_every_token = not batch.pooling and batch.answers is None  # no other batch is ever padded
    is_real = batch.target.is_real if has_every_token and not batch.target.division.counts else None
    output = Output(
        x,
        batch.labels,
        vocabulary,
        batch.examples,
        batch.mean_label_weight,
        batch.labels_an_example,
        aux_losses=aux_losses,
        own_labels=batch.own_labels,
        is_real=is_real,
    )
    total = batch.loss(output)
    if total.ndim:
        raise UserError(f"a loss must return one number, its sum over the labels, and this has {list(total.shape)}")
    return batch.sums.add(total * batch.loss_share, aux_losses, batch.label_share, "train/{}")
