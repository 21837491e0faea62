"""An exchange of rows within a group, whose gradients go back the way that the rows came."""

from typing import Any

import torch
from torch import Tensor

from manyheads.parallel.group import Group


def all_to_all(rows: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
    """Do what `Group.all_to_all` does, with a backward pass."""
    return _AllToAll.apply(rows, group, sent, received)


class _AllToAll(torch.autograd.Function):
    """The function of `all_to_all`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
        ctx.group = group
        ctx.sent = sent
        ctx.received = received
        return group.all_to_all(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.group.all_to_all(grad, ctx.received, ctx.sent), None, None, None
