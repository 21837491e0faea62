"""A layer of the encoder or the decoder (section 3.1). Every tensor here is [tokens, d_model]."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from manyheads.backends.generic import Backend
from manyheads.backends.noise import chance
from manyheads.config.choice import Configurable
from manyheads.config.model import LayerSpec
from manyheads.config.resolved import ModelSpec
from manyheads.errors import UserError
from manyheads.model.attention.guided import GuidedCrossAttention
from manyheads.model.attention.multi_head import CrossAttention
from manyheads.model.attention.sdpa import AttentionBackend, CheckedAttention
from manyheads.model.aux_losses import AuxLoss
from manyheads.model.batch import Tokens
from manyheads.model.dropout import Dropout, RepeatableRandomness
from manyheads.model.norms import new_norm
from manyheads.model.structure import stacks
from manyheads.model.sublayer import Site, Sublayer, has_hooks
from manyheads.parallel.group import ALONE, Group
from manyheads.parallel.lora import add_adapters
from manyheads.parallel.parameters import outline_of, placement_of
from manyheads.parallel.sequence import shard_of, whole_of
from manyheads.parallel.tensor import with_one_gradient


class Layer(nn.Module, Configurable):
    """The paper's residual layer. A layer is the unit that is compiled, recomputed, and gathered by ZeRO 3."""

    streams: ClassVar[int] = 1  # the vectors that a token has between two layers of a stack
    keeps_activations: ClassVar[bool] = True  # for its backward pass
    capture_obstacle: ClassVar[str] = ""  # why its training cannot be replayed from a CUDA graph, if it cannot

    def __init__(
        self, spec: LayerSpec, config: ModelSpec, group: Group, backend: Backend, experts: Group, sequence: Group
    ) -> None:
        """Build the layer's sublayers, each with its norm and its dropout.

        The ranks of `sequence` divide the tokens, so the layer's input and output have only this rank's share.
        """
        super().__init__()
        self.spec = spec
        self.kinds = spec.sublayers
        self.tag = f"{spec.stack}.{spec.number:02d}"
        self.sequence = sequence
        self.backend = backend
        self.drop_rate = config.layer_drop
        self.pre_norm = config.norm == "pre"
        self.recomputes = False
        self.offloads = False
        site = Site(spec.name, config, group, backend, _gain(spec, config), experts, window=spec.window)
        for kind in self.kinds:
            self.add_module(kind, self._new_sublayer(kind, site))
        self.has_output_norms = config.output_norms
        normed = [*self.kinds, *(f"{kind}_output" for kind in self.kinds if config.output_norms)]
        self.norms = nn.ModuleDict({name: new_norm(config, backend, sequence) for name in normed})
        self.dropouts = {kind: Dropout(config.dropout, f"{spec.name}.{kind}", backend) for kind in self.kinds}
        # The seeding of attention dropout cannot be traced once for all.
        self.compiles = self.can_compile(spec) and not config.attention_dropout

    @classmethod
    def can_compile(cls, spec: LayerSpec) -> bool:
        """Return whether torch.compile can trace a layer of this kind with these sublayers."""
        return spec.attention.cls.compiles and spec.feed_forward.cls.compiles and not spec.is_guided

    def _new_sublayer(self, kind: str, layer_site: Site) -> Sublayer:
        """Build the `self_attention`, `cross_attention` or `feed_forward` sublayer, with any LoRA adapters."""
        choice = {"self_attention": self.spec.attention, "feed_forward": self.spec.feed_forward}.get(kind)
        cross_attention = GuidedCrossAttention if self.spec.is_guided else CrossAttention
        cls = choice.cls if choice else cross_attention
        takes_shards = cls.takes_shards and self.sequence.size > 1
        site = replace(layer_site, name=f"{layer_site.name}.{kind}", takes_shards=takes_shards)
        sublayer: Sublayer = outline_of(site.name, partial(cls, site, choice.settings if choice else None))
        if site.config.lora:
            add_adapters(sublayer, site.name, site.config.lora)
        sublayer.has_ordinary_parameters = any(
            placement_of(parameter).is_ordinary for parameter in sublayer.parameters()
        )
        return sublayer

    def forward(self, x: Tensor, tokens: Tokens, sdpa: AttentionBackend, *source: Any) -> Tensor:
        """Run the layer on `x` [tokens, d_model]. In training it may be skipped, compiled or recomputed.

        With cross-attention, `source` is its attention backend and the encoder's output.
        """
        if not torch.is_grad_enabled():
            return self.compute(x, tokens, sdpa, *source)
        if self.is_dropped(tokens):
            return skipped(x, *source)
        run = _recomputed if self.recomputes else _computed
        # A compiled graph would not see a hook that came later, or one that only another layer has.
        if self.compiles and self.backend.compiles and not self._has_inner_hooks():
            # It has no use for the share, and would be compiled again for a static batch, where that is a tensor.
            x, aux_losses = self.backend.compiled(run)(self, x, replace(tokens, share=1.0), sdpa, *source)
        else:
            x, aux_losses = run(self, x, tokens, sdpa, *source)
        return self.with_aux_losses(x, tokens, aux_losses)

    def _has_inner_hooks(self) -> bool:
        """Return whether any module within the layer has a hook."""
        return any(has_hooks(module) for module in self.modules() if module is not self)

    def is_dropped(self, tokens: Tokens) -> bool:
        """Return whether LayerDrop (Fan et al., 2020) skips this layer. It decides once for a whole step."""
        noise = tokens.noise
        return bool(self.drop_rate and noise and chance(noise.seed, noise.step, self.tag) < self.drop_rate)

    def with_aux_losses(self, x: Tensor, tokens: Tokens, aux_losses: list[AuxLoss]) -> Tensor:
        """Count this layer's auxiliary losses in the batch's sums, and return `x`, tied to their backward pass."""
        return tokens.sums.add(x, aux_losses, tokens.share, f"{{}}/{self.tag}")

    def compute(self, x: Tensor, tokens: Tokens, sdpa: AttentionBackend, *source: Any) -> Tensor:
        """Apply each sublayer in turn to `x` [tokens, d_model], with its residual connection.

        That is `LayerNorm(x + Dropout(Sublayer(x)))`, or with pre-norm `x + Dropout(Sublayer(LayerNorm(x)))`.
        """
        for kind in self.kinds:
            norm = self.norms[kind]
            context = self.context(kind, tokens, sdpa, source, x.dtype)
            x = self.branch(kind, norm(x) if self.pre_norm else x, tokens, context, add_to=x)
            if not self.pre_norm:
                x = norm(x)
        return x

    def context(self, kind: str, tokens: Tokens, sdpa: AttentionBackend, source: tuple, dtype: torch.dtype) -> tuple:
        """Return the arguments that a sublayer of this kind takes after its input and the tokens."""
        if tokens.whole and not getattr(self, kind).tokenwise:
            return self._whole_context(kind, tokens.whole, sdpa, source, dtype)
        if kind == "self_attention":
            return (CheckedAttention(sdpa, tokens.count, dtype),)
        return source if kind == "cross_attention" else ()

    def _whole_context(self, kind: str, whole: Tokens, sdpa: Any, source: tuple, dtype: torch.dtype) -> tuple:
        """Return `context` for a sublayer that is given all the tokens of a context group."""
        if kind == "cross_attention":
            exchanged, memory = source
            return exchanged.whole, exchanged.keys.gathered(memory)
        return self.context(kind, whole, sdpa.whole, source, dtype)

    def branch(self, kind: str, x: Tensor, tokens: Tokens, context: tuple, add_to: Tensor | None = None) -> Tensor:
        """Return `Dropout(Sublayer(x))` for the sublayer of this kind, plus `add_to` if given.

        Under sequence parallelism, a sublayer that does not take shards is given all the tokens.
        """
        sublayer = getattr(self, kind)
        if tokens.whole and not sublayer.tokenwise:
            y = shard_of(
                self._on_whole(sublayer, whole_of(x, self.sequence, tokens.count), tokens, context), self.sequence
            )
        else:
            gathers = ALONE if sublayer.takes_shards else self.sequence
            y = shard_of(_called(sublayer, whole_of(x, gathers, tokens.count), tokens, *context), gathers)
        if self.has_output_norms:
            y = self.norms[f"{kind}_output"](y.to(x.dtype))
        return self.dropouts[kind](y.to(x.dtype), tokens.residual_noise, add_to)

    def _on_whole(self, sublayer: Sublayer, x: Tensor, tokens: Tokens, context: tuple) -> Tensor:
        """Run a sublayer on all the tokens of a context group, as each of its ranks does, and return this rank's."""
        assert tokens.whole
        division = tokens.division
        aux_losses: list[AuxLoss] = []
        rotation = None if tokens.rotation is None else division.gathered(tokens.rotation)
        whole = replace(tokens.whole, rotation=rotation, bias=tokens.bias, aux_losses=aux_losses)
        shards = self.sequence if sublayer.takes_shards else ALONE
        y = whole_of(_called(sublayer, shard_of(division.gathered(x), shards), whole, *context), shards, whole.count)
        if tokens.aux_losses is not None:
            tokens.aux_losses.extend(each._replace(total=each.total / division.group.size) for each in aux_losses)
        return division.own_rows(y)

    def flops(self, source: float, target: float) -> float:
        """Return the FLOPs of the layer's forward pass for one example with these lengths of source and target."""
        tokens = source if self.spec.stack == "encoder" else target
        return sum(
            getattr(self, kind).flops(tokens, source if kind == "cross_attention" else tokens) for kind in self.kinds
        )


def _gain(spec: LayerSpec, config: ModelSpec) -> float:
    """Return the factor on each sublayer's last matrix. With `depth_scaled`, a stack adds as much at any depth."""
    if config.init != "depth_scaled":
        return 1.0
    return (len(spec.sublayers) * len(stacks(config)[spec.stack])) ** -0.5


def skipped(x: Tensor, _: Any = None, memory: Tensor | None = None) -> Tensor:
    """Return the output of a layer that LayerDrop skips, which equals its input `x`.

    The encoder's output still gets a gradient, of zeros, since the stage that gave it waits for one.
    """
    return x if memory is None else x + memory[:0].sum().to(x.dtype)


def _called(sublayer: Sublayer, x: Tensor, tokens: Tokens, *context: Any) -> Tensor:
    """Call a sublayer with repeatable random numbers, and refuse an output whose shape is not that of `x`."""
    site = sublayer.site
    if sublayer.has_ordinary_parameters:
        x = with_one_gradient(x, site.group)
    draws_nothing = sublayer.compiles or sublayer.takes_shards or sublayer.captures  # from torch's generator
    if draws_nothing or tokens.noise is None:
        y = sublayer(x, tokens, *context)
    else:
        with RepeatableRandomness(site.name, tokens, tokens.noise, site.backend):
            y = sublayer(x, tokens, *context)
    if y.shape != x.shape:
        raise UserError(f"{site.name} must return the shape that it is given, {list(x.shape)}, and not {list(y.shape)}")
    return y


def _computed(layer: Layer, x: Tensor, tokens: Tokens, *context: Any) -> tuple[Tensor, list[AuxLoss]]:
    """Return the layer's output and its auxiliary losses.

    Those are returned, and not added to the sums here, so that a recomputation does not count them again.
    """
    aux_losses: list[AuxLoss] = []
    return layer.compute(x, replace(tokens, aux_losses=aux_losses), *context), aux_losses


def _recomputed(*arguments: Any) -> tuple[Tensor, list[AuxLoss]]:
    """Return what `_computed` does, and have the backward pass run it again in place of keeping activations.

    It is compiled with its checkpoint, so that the backward pass is one graph and never traces the layer again.
    """
    return checkpoint(_computed, *arguments, use_reentrant=False, preserve_rng_state=False)
