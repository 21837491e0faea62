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
    """A layer that keeps no activations, since its backward pass works its input out from its output.

    Between two of them, `x` is [tokens, 2 x d_model].
    """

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
        """Run the layer on the two streams. A stack's first layer makes them, and its last returns their mean."""
        x = x.double().repeat(1, 2) if self.spec.number == 0 else x.double()
        if not torch.is_grad_enabled():
            x = self.compute(x, tokens, sdpa, *source)
        elif self.is_dropped(tokens):
            x = skipped(x, *source)
        else:
            aux_losses: list[AuxLoss] = []
            cross_sdpa, memory = source or (None, None)
            learning = (parameter for parameter in self.parameters() if parameter.requires_grad)
            arguments = (self, replace(tokens, aux_losses=aux_losses), sdpa, cross_sdpa)
            x, *totals = _Reversed.apply(arguments, x, memory, tokens.bias, tokens.rotation, *learning)
            aux_losses = [aux_loss._replace(total=total) for aux_loss, total in zip(aux_losses, totals, strict=True)]
            x = self.with_aux_losses(x, tokens, aux_losses)
        return x.unflatten(1, (2, -1)).mean(1) if self.spec.is_last else x

    def compute(self, x: Tensor, tokens: Tokens, sdpa: AttentionBackend, *source: Any) -> Tensor:
        """Apply each sublayer in turn to the two streams: [tokens, 2 x d_model] -> the same."""
        a, b = x.chunk(2, 1)
        for kind in self.kinds:
            a, b = b, a + self.term(kind, b, tokens, sdpa, source)
        return torch.cat([a, b], 1)

    def term(self, kind: str, b: Tensor, tokens: Tokens, sdpa: AttentionBackend, source: tuple) -> Tensor:
        """Return what a sublayer adds to one stream, from the other stream `b`: [tokens, d_model] -> the same."""
        b = b.to(next(self.norms.parameters()).dtype).contiguous()
        return self.branch(kind, self.norms[kind](b), tokens, self.context(kind, tokens, sdpa, source, b.dtype))


class _Reversed(torch.autograd.Function):
    """A reversible layer's forward and backward passes. It returns the output and each auxiliary loss's total.

    It saves no activation. The stage's `tokens.shared` holds the output of the layer whose backward pass is next.
    """

    @staticmethod
    def forward(ctx: Any, arguments: tuple, x: Tensor, memory: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
        layer, tokens, sdpa, cross_sdpa = arguments
        ctx.arguments = arguments
        ctx.memory = memory
        y = layer.compute(x, tokens, sdpa, cross_sdpa, memory)
        tokens.shared[:] = [y.detach()]
        return y, *(aux_loss.total.clone() for aux_loss in tokens.aux_losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *aux_grads: Tensor) -> tuple[Tensor | None, ...]:
        """Undo each sublayer, last first, to recover its input, and run it again to get its gradients."""
        layer, tokens, sdpa, cross_sdpa = ctx.arguments
        remaining_aux_grads = list(aux_grads)
        memory, bias = (x if x is None else x.detach().requires_grad_() for x in (ctx.memory, tokens.bias))
        rotation = tokens.rotation
        if rotation is not None:
            rotation = rotation.detach().requires_grad_(rotation.requires_grad)
        tokens = replace(tokens, bias=bias, rotation=rotation)
        inputs = [memory, bias, rotation, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
        wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
        grad_by_id: dict[int, Tensor] = {}
        a, b = tokens.shared.pop().chunk(2, 1)
        grad_a, grad_b = grad.chunk(2, 1)
        for kind in reversed(layer.kinds):
            aux_losses: list[AuxLoss] = []
            with torch.enable_grad():
                sublayer_input = a.detach().requires_grad_()
                y = layer.term(kind, sublayer_input, replace(tokens, aux_losses=aux_losses), sdpa, (cross_sdpa, memory))
            pairs = [(y, grad_b.to(y.dtype))]  # each output with its gradient
            pairs += [(aux_loss.total, remaining_aux_grads.pop()) for aux_loss in reversed(aux_losses)]
            outputs, gradients = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            grad_input, *wanted_grads = torch.autograd.grad(
                outputs, [sublayer_input, *wanted], gradients, allow_unused=True
            )
            grad_by_id |= {id(x): grad_x for x, grad_x in zip(wanted, wanted_grads, strict=True) if grad_x is not None}
            # The streams swap back, and so do their gradients.
            a, b = b - y.detach(), a
            grad_a, grad_b = grad_b, grad_a + grad_input
        tokens.shared.append(torch.cat([a, b], 1))
        return None, torch.cat([grad_a, grad_b], 1), *(grad_by_id.get(id(tensor)) for tensor in inputs)
