"""Parameters that know their place in the whole model, and their initial values.

A split parameter is always cut along its first axis. So whatever a rank holds of a parameter, under a tensor
split and ZeRO together, is one range of the whole parameter's flattened elements. Initialising, saving and
loading all work on such ranges, and none of them needs to know the layout.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from manyheads.backends.noise import noise_key
from manyheads.errors import UserError
from manyheads.parallel.group import Group
from manyheads.parallel.watchdog import beat

Model = TypeVar("Model", bound=nn.Module)

Read = Callable[[int, int], np.ndarray]  # a range of a tensor's flattened elements

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Init:
    """Initial values of which any range can be drawn alone."""

    kind: Literal["constant", "uniform", "normal"]
    scales: tuple[float, ...]  # the value, bound or deviation of each row, repeating


ZEROS, ONES = Init("constant", (0.0,)), Init("constant", (1.0,))


def xavier(fan_in: int, fan_out: int, gain: float = 1.0) -> Init:
    return Init("uniform", (gain * math.sqrt(6 / (fan_in + fan_out)),))


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]  # of the whole parameter
    start: int  # of this tensor rank's part, in flattened elements
    is_split: bool
    init: Init | Callable[[int], np.ndarray]  # or from the seed to all the values, flat
    can_split: bool = False
    is_frozen: bool = False
    is_expert: bool = False  # its first axis is a layer's experts
    fixed_rows: int = 0  # at the start of this tensor rank's part, which get no gradient

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > (2 if self.is_expert else 1)

    @property
    def matrices(self) -> tuple[int, int, int]:
        """Its shape as [matrices, rows, columns]."""
        count, rows, *rest = (*self.shape, 1) if self.is_expert else (1, *self.shape, 1)
        return count, rows, math.prod(rest)

    @property
    def is_ordinary(self) -> bool:
        """Whether torch made it, in a user's module."""
        return not isinstance(self.init, Init)

    def clip(self, values: Tensor, offset: int = 0) -> tuple[int, Tensor]:
        """For flat values at `offset` in this rank's part: their start in the whole, and them without padding."""
        start = self.start + offset
        return start, values[: max(math.prod(self.shape) - start, 0)]


def new_parameter(shape: tuple[int, ...], init: Init, group: Group | None = None, rows: int = 0) -> nn.Parameter:
    """This rank's part of a parameter, on the meta device. `rows` is each rank's count, if some are padding."""
    rank, ranks = (group.rank, group.size) if group else (0, 1)
    if shape[0] % ranks and not rows:
        raise UserError(f"parallel.tensor={ranks} does not divide a layer's {shape[0]} features")
    part = (rows or shape[0] // ranks, *shape[1:])
    return _placed(
        torch.empty(part, device="meta"), Placement(shape, rank * math.prod(part), ranks > 1, init, bool(group))
    )


def new_expert_parameter(shape: tuple[int, ...], init: Init, group: Group) -> nn.Parameter:
    return marked(new_parameter(shape, init, group), is_expert=True)


def marked(parameter: nn.Parameter, **changes: Any) -> nn.Parameter:
    """Change its placement. Do so before it is given memory."""
    parameter.placement = replace(placement_of(parameter), **changes)  # type: ignore[attr-defined]
    return parameter


def _placed(values: Tensor, placement: Placement) -> nn.Parameter:
    parameter = nn.Parameter(values, requires_grad=not placement.is_frozen)
    parameter.placement = placement  # type: ignore[attr-defined]
    return parameter


def placement_of(parameter: Tensor) -> Placement:
    return parameter.placement  # type: ignore[attr-defined]


def outline_of(name: str, construct: Callable[[], Model]) -> Model:
    """A module whose ordinary parameters become ours: whole on each tensor rank, and on the meta device for now.

    They keep their own initialisation: when their values are needed, the module is constructed again under a seed.
    """

    def adopt(path: str, parameter: nn.Parameter) -> nn.Parameter:
        if hasattr(parameter, "placement"):
            if parameter._version:
                raise UserError(f"{name}.{path} has no values to write to yet: give its layer an `init`")
            placement = placement_of(parameter)
        elif parameter.is_meta:
            raise UserError(f"{name}.{path} has no values: construct each module anew, and do not deepcopy it")
        elif not parameter.is_floating_point():
            raise UserError(f"{name}.{path} holds {parameter.dtype}: make it a buffer")
        else:
            placement = Placement(tuple(parameter.shape), 0, False, partial(_own_values, construct, name, path))
        return _placed(
            torch.empty(parameter.shape, device="meta"), replace(placement, is_frozen=not parameter.requires_grad)
        )

    return _replace_parameters(_construct(construct, name), adopt)


def _construct(construct: Callable[[], Model], *key: object) -> Model:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(noise_key(*key))
        return construct()


_last_constructed = lru_cache(maxsize=1)(_construct)


def _own_values(construct: Callable[[], nn.Module], name: str, path: str, seed: int) -> np.ndarray:
    return _last_constructed(construct, name, seed).get_parameter(path).detach().float().flatten().numpy()


def materialize(
    model: Model, device: torch.device, dtype: torch.dtype, then: Callable[[nn.Parameter], object] = id
) -> Model:
    """Give each parameter memory, as zeros that never exist on another device or in another type."""

    def allocate(_: str, outline: nn.Parameter) -> nn.Parameter:
        then(parameter := _placed(torch.zeros(outline.shape, dtype=dtype, device=device), placement_of(outline)))
        return parameter

    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device, dtype if buffer.is_floating_point() else None))
    return _replace_parameters(model, allocate)


def _replace_parameters(model: Model, new: Callable[[str, nn.Parameter], nn.Parameter]) -> Model:
    """One that several modules share stays shared."""
    replacements = {parameter: new(path, parameter) for path, parameter in model.named_parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, replacements[parameter])
    return model


def fill(values: Tensor, start: int, read: Read) -> None:
    """Fill flat `values`, which begin at element `start`, from `read(start, stop)`, a little at a time."""
    for part in values.split(_CHUNK) if len(values) else ():
        part.copy_(torch.from_numpy(read(start, start + len(part))))
        start += len(part)
        beat()


def initial_values(seed: int, name: str, placement: Placement, start: int, stop: int) -> np.ndarray:
    """Elements `start` to `stop` of a parameter. They depend on nothing but the seed and the name."""
    init = placement.init
    if not isinstance(init, Init):
        return init(seed)[start:stop]
    rows = np.arange(start, stop) // math.prod(placement.shape[1:])
    values = np.array(init.scales)[rows % len(init.scales)]
    if init.kind != "constant":
        bits = np.random.PCG64([seed, zlib.crc32(name.encode())]).advance(start).random_raw(stop - start)
        uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-51 - 1  # strictly between -1 and 1
        values *= uniform if init.kind == "uniform" else math.sqrt(2) * torch.from_numpy(uniform).erfinv().numpy()
    return values.astype(np.float32)
