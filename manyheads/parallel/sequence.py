"""Sequence parallelism: between the split layers, each tensor rank has only its shard of a micro-batch's tokens.

The shards are equal, the last ones padded with rows that get no gradient. With a group of one, nothing here acts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.parallel.group import Group


def shard_of(x: Tensor, group: Group) -> Tensor:
    """This rank's tokens, of an `x` that is the same on every rank."""
    return _Shard.apply(x, group, False) if group.size > 1 else x


def shard_of_sum(x: Tensor, group: Group) -> Tensor:
    """This rank's tokens, of the sum of every rank's `x`."""
    return _Shard.apply(x, group, True) if group.size > 1 else x


def whole_of(shard: Tensor, group: Group, tokens: int) -> Tensor:
    """For work that every rank then repeats."""
    return _Whole.apply(shard, group, tokens) if group.size > 1 else shard


def gathered(shard: Tensor, group: Group) -> Tensor:
    """With the padding, and with no gradient."""
    whole = shard.new_empty(group.size * shard.shape[0], shard.shape[1])
    group.shard(whole.view(-1)).copy_(shard.reshape(-1))
    group.all_gather_(whole.view(-1))()
    return whole


def scattered(x: Tensor, group: Group, sums: bool) -> Tensor:
    """With no gradient."""
    padded = F.pad(x, (0, 0, 0, -x.shape[0] % group.size)).contiguous()  # always a copy
    if sums:
        group.reduce_scatter_(padded.view(-1))()
    return group.shard(padded.view(-1)).view(-1, x.shape[1]).clone()  # a view would keep all the rest


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, sums: bool) -> Tensor:
        ctx.group, ctx.tokens = group, x.shape[0]
        return scattered(x, group, sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return gathered(grad, ctx.group)[: ctx.tokens], None, None


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: Group, tokens: int) -> Tensor:
        ctx.group = group
        return gathered(shard, group)[:tokens].clone()  # autograd forbids changes to a view that is made here

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return scattered(grad, ctx.group, sums=False), None, None
