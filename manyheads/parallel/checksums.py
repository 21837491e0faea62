"""Checksums of tensors that are cheap enough to take at every step, and exact: any one flipped bit changes them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from manyheads.parallel.group import Group

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by a value's bytes


class Copies(NamedTuple):
    """Some tensors that every member of a group has, and that must be equal on all."""

    group: Group
    tensors: list[Tensor]
    own_shards: list[Tensor]  # the parts of them that come from this rank, if each member gives a part


def checksum(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Return the sum of the tensors' bits, taken as integers of their own width that wrap round."""
    sums: dict[tuple, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        integers = tensor.detach().view(_INTEGERS[tensor.element_size()])
        sums[integers.device, integers.dtype].append(integers.sum(dtype=integers.dtype))
    totals = (torch.stack(some).sum(dtype=some[0].dtype).to(device) for some in sums.values())
    return sum(totals, torch.zeros((), dtype=torch.int64, device=device))
