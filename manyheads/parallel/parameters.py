"""Parameters that know their place in the whole model, and their initial values.

A split parameter is always cut along its first axis. So whatever a rank holds of a parameter, under a tensor
split and ZeRO together, is one range of the whole parameter's flattened elements. Initialising, saving and
loading all work on such ranges, and none of them needs to know the layout.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from manyheads.parallel.grid import Group
from manyheads.parallel.watchdog import beat

Model = TypeVar("Model", bound=nn.Module)

ALONE = Group()
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Init:
    kind: Literal["constant", "uniform", "normal"]
    scales: tuple[float, ...]  # the value, bound or deviation of each row, repeating


ZEROS, ONES = Init("constant", (0.0,)), Init("constant", (1.0,))


def xavier_bound(fan_in: int, copy_to_group: int) -> float:
    return math.sqrt(6 / (fan_in + copy_to_group))


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]  # of the whole parameter
    start: int  # of this tensor rank's part, in flattened elements
    is_split: bool
    init: Init

    def clip(self, values: Tensor, offset: int = 0) -> tuple[int, Tensor]:
        """For flat values at `offset` in this rank's part: their start in the whole, and them without padding."""
        start = self.start + offset
        return start, values[: max(math.prod(self.shape) - start, 0)]


def new_parameter(shape: tuple[int, ...], init: Init, group: Group = ALONE, rows: int | None = None) -> nn.Parameter:
    """This rank's part of a parameter, as zeros. `rows` is each rank's count of rows, if some are padding."""
    part = (rows or shape[0] // group.size, *shape[1:])
    parameter = nn.Parameter(torch.zeros(part))
    parameter.placement = Placement(shape, group.rank * math.prod(part), group.size > 1, init)  # type: ignore[attr-defined]
    return parameter


def placement_of(parameter: Tensor) -> Placement:
    return parameter.placement  # type: ignore[attr-defined]


def build_on(device: torch.device, dtype: torch.dtype, build: Callable[[], Model]) -> Model:
    """The model with its parameters as zeros, which never exist on another device or in another type."""
    with torch.device("meta"):
        model = build()
    for module in model.modules():
        for name, outline in list(module.named_parameters(recurse=False)):
            parameter = nn.Parameter(torch.zeros(outline.shape, dtype=dtype, device=device))
            vars(parameter).update(vars(outline))
            module.register_parameter(name, parameter)
    return model


def fill(values: Tensor, start: int, read: Callable[[int, int], np.ndarray]) -> None:
    """Fill flat `values`, which begin at element `start`, from `read(start, stop)`, a little at a time."""
    for part in values.split(_CHUNK):
        part.copy_(torch.from_numpy(read(start, start + len(part))))
        start += len(part)
        beat()


def initial_values(seed: int, name: str, placement: Placement, start: int, stop: int) -> np.ndarray:
    """Elements `start` to `stop` of a parameter. They depend on nothing but the seed and the name."""
    init = placement.init
    rows = np.arange(start, stop) // math.prod(placement.shape[1:])
    values = np.array(init.scales)[rows % len(init.scales)]
    if init.kind != "constant":
        bits = np.random.PCG64([seed, zlib.crc32(name.encode())]).advance(start).random_raw(stop - start)
        uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-51 - 1  # strictly between -1 and 1
        values *= uniform if init.kind == "uniform" else math.sqrt(2) * torch.from_numpy(uniform).erfinv().numpy()
    return values.astype(np.float32)
