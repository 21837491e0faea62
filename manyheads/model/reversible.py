"""Reversible layers (Gomez et al., 2017; Kitaev et al., 2020): a layer's input is worked out from its output.

A stack has two streams, which begin as its input and end as their mean. Each sublayer f turns (a, b) into
(b, a + f(b)). The streams are fp64, so that the subtraction gives back the very input, and with it the same hashes
and the same experts.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from manyheads.config.model import LayerSpec
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.aux_losses import AuxLoss
from manyheads.model.batch import Tokens
from manyheads.model.layers import Layer, skipped


class ReversibleLayer(Layer):
    """Between two of them, `x` is [tokens, 2 x d_model]."""

    streams = 2
    keeps_activations = False
    capture_obstacle = "reversible layers run a backward pass of their own"

    @classmethod
    def check(cls, config: Config) -> None:
        if config.model.norm != "pre":
            raise UserError("model.reversible needs model.norm=pre")

    @classmethod
    def can_compile(cls, spec: LayerSpec) -> bool:
        return False

    def forward(self, x: Tensor, tokens: Tokens, sdpa: AttentionBackend, *source: Any) -> Tensor:
        x = x.double().repeat(1, 2) if self.spec.number == 0 else x.double()
        if not torch.is_grad_enabled():
            x = self.compute(x, tokens, sdpa, *source)
        elif self.is_dropped(tokens):
            x = skipped(x, *source)
        else:
            aux_losses: list[AuxLoss] = []
            cross_sdpa, memory = source or (None, None)
            learning = (each for each in self.parameters() if each.requires_grad)
            given = (self, replace(tokens, aux_losses=aux_losses), sdpa, cross_sdpa)
            x, *totals = _Reversed.apply(given, x, memory, tokens.bias, *learning)
            aux_losses = [term._replace(total=total) for term, total in zip(aux_losses, totals, strict=True)]
            x = self.with_aux_losses(x, tokens, aux_losses)
        return x.unflatten(1, (2, -1)).mean(1) if self.spec.is_last else x

    def compute(self, x: Tensor, tokens: Tokens, sdpa: AttentionBackend, *source: Any) -> Tensor:
        a, b = x.chunk(2, 1)
        for kind in self.kinds:
            a, b = b, a + self.term(kind, b, tokens, sdpa, source)
        return torch.cat([a, b], 1)

    def term(self, kind: str, b: Tensor, tokens: Tokens, sdpa: AttentionBackend, source: tuple) -> Tensor:
        b = b.to(next(self.norms.parameters()).dtype).contiguous()
        return self.branch(kind, self.norms[kind](b), tokens, self.context(kind, tokens, sdpa, source, b.dtype))


class _Reversed(torch.autograd.Function):
    """It saves no activation. The stage's `tokens.shared` holds the output of the layer whose backward pass is next."""

    @staticmethod
    def forward(ctx: Any, given: tuple, x: Tensor, memory: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
        layer, tokens, sdpa, cross_sdpa = ctx.given = given
        ctx.memory, y = memory, layer.compute(x, tokens, sdpa, cross_sdpa, memory)
        tokens.shared[:] = [y.detach()]
        return y, *(term.total.clone() for term in tokens.aux_losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *of_terms: Tensor) -> tuple[Tensor | None, ...]:
        (layer, tokens, sdpa, cross_sdpa), remaining = ctx.given, list(of_terms)
        memory, bias = (x if x is None else x.detach().requires_grad_() for x in (ctx.memory, tokens.bias))
        inputs = [memory, bias, *(each for each in layer.parameters() if each.requires_grad)]
        wanted, found = [each for each in inputs if each is not None], dict[int, Tensor]()
        (a, b), (of_a, of_b) = tokens.shared.pop().chunk(2, 1), grad.chunk(2, 1)
        for kind in reversed(layer.kinds):
            aux_losses: list[AuxLoss] = []
            with torch.enable_grad():
                given = a.detach().requires_grad_()
                y = layer.term(
                    kind, given, replace(tokens, aux_losses=aux_losses, bias=bias), sdpa, (cross_sdpa, memory)
                )
            pairs = [(y, of_b.to(y.dtype)), *((term.total, remaining.pop()) for term in reversed(aux_losses))]
            outputs, gradients = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            of_given, *others = torch.autograd.grad(outputs, [given, *wanted], gradients, allow_unused=True)
            found |= {id(each): own for each, own in zip(wanted, others, strict=True) if own is not None}
            a, b, of_a, of_b = b - y.detach(), a, of_b, of_a + of_given
        tokens.shared.append(torch.cat([a, b], 1))
        return None, torch.cat([of_a, of_b], 1), *(found.get(id(each)) for each in inputs)
