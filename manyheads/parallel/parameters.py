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


ZEROS = Init("constant", (0.0,))
ONES = Init("constant", (1.0,))


def xavier(fan_in: int, fan_out: int, gain: float = 1.0) -> Init:
    """Return Xavier's uniform initialisation for a matrix with these counts of inputs and outputs."""
    return Init("uniform", (gain * math.sqrt(6 / (fan_in + fan_out)),))


@dataclass(frozen=True)
class Placement:
    """A parameter's whole shape, where this tensor rank's part lies in it, and how it starts and learns."""

    shape: tuple[int, ...]  # of the whole parameter
    start: int  # of this tensor rank's part, in flattened elements
    is_split: bool
    init: Init | Callable[[int], np.ndarray]  # or from the seed to all the values, flat
    can_split: bool = False
    is_frozen: bool = False
    is_expert: bool = False  # its first axis is a layer's experts
    has_partial_gradient: bool = False  # it is whole on each tensor rank, which uses it for its own heads only
    fixed_rows: int = 0  # at the start of this tensor rank's part, which get no gradient

    @property
    def is_matrix(self) -> bool:
        """Whether the parameter, or each expert's part of it, has more than one axis."""
        return len(self.shape) > (2 if self.is_expert else 1)

    @property
    def matrices(self) -> tuple[int, int, int]:
        """Its shape as [matrices, rows, columns]."""
        count = self.shape[0] if self.is_expert else 1
        shape = self.shape[1:] if self.is_expert else self.shape
        rows = shape[0] if shape else 1
        return count, rows, math.prod(shape[1:])

    @property
    def is_ordinary(self) -> bool:
        """Whether torch made it, in a user's module."""
        return not isinstance(self.init, Init)

    def clip(self, values: Tensor, offset: int = 0) -> tuple[int, Tensor]:
        """Return where flat values at `offset` in this rank's part start in the whole, and them without padding."""
        start = self.start + offset
        return start, values[: max(math.prod(self.shape) - start, 0)]


def new_parameter(shape: tuple[int, ...], init: Init, group: Group | None = None, rows: int = 0) -> nn.Parameter:
    """Return this rank's part of a new parameter, on the meta device.

    A `group` splits it along its first axis. `rows` is each rank's count, if some are padding.
    """
    rank = group.rank if group else 0
    ranks = group.size if group else 1
    if shape[0] % ranks and not rows:
        raise UserError(f"parallel.tensor={ranks} does not divide a layer's {shape[0]} features")
    part = (rows or shape[0] // ranks, *shape[1:])
    placement = Placement(shape, start=rank * math.prod(part), is_split=ranks > 1, init=init, can_split=bool(group))
    return _placed(torch.empty(part, device="meta"), placement)


def new_expert_parameter(shape: tuple[int, ...], init: Init, group: Group) -> nn.Parameter:
    """Return this rank's part of a new parameter whose first axis is a layer's experts, on the meta device."""
    return marked(new_parameter(shape, init, group), is_expert=True)


def marked(parameter: nn.Parameter, **changes: Any) -> nn.Parameter:
    """Change these fields of a parameter's placement, and return the parameter. Do so before it is given memory."""
    parameter.placement = replace(placement_of(parameter), **changes)  # type: ignore[attr-defined]
    return parameter


def _placed(values: Tensor, placement: Placement) -> nn.Parameter:
    """Return the values as a parameter that carries this placement, and learns unless that is frozen."""
    parameter = nn.Parameter(values, requires_grad=not placement.is_frozen)
    parameter.placement = placement  # type: ignore[attr-defined]
    return parameter


def placement_of(parameter: Tensor) -> Placement:
    """Return the placement that a parameter carries."""
    return parameter.placement  # type: ignore[attr-defined]


def outline_of(name: str, construct: Callable[[], Model]) -> Model:
    """Construct a module, and return it with all its parameters on the meta device, each with a placement.

    Ordinary parameters are whole on each tensor rank. They keep their own initialisation: when their values are needed,
    the module is constructed again under a seed.
    """

    def adopt(path: str, parameter: nn.Parameter) -> nn.Parameter:
        """Return a parameter's stand-in on the meta device. Refuse one whose values could not be made again."""
        if hasattr(parameter, "placement"):
            if parameter._version:
                raise UserError(f"{name}.{path} has no values to write to yet: give its layer an `init`")
            placement = placement_of(parameter)
        elif parameter.is_meta:
            raise UserError(f"{name}.{path} has no values: construct each module anew, and do not deepcopy it")
        elif not parameter.is_floating_point():
            raise UserError(f"{name}.{path} holds {parameter.dtype}: make it a buffer")
        else:
            init = partial(_own_values, construct, name, path)
            placement = Placement(tuple(parameter.shape), start=0, is_split=False, init=init)
        placement = replace(placement, is_frozen=not parameter.requires_grad)
        return _placed(torch.empty(parameter.shape, device="meta"), placement)

    return _replace_parameters(_construct(construct, name), adopt)


def _construct(construct: Callable[[], Model], *key: object) -> Model:
    """Call `construct` with torch's CPU generator seeded from `key`, and leave that generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(noise_key(*key))
        return construct()


_last_constructed = lru_cache(maxsize=1)(_construct)


def _own_values(construct: Callable[[], nn.Module], name: str, path: str, seed: int) -> np.ndarray:
    """Return the flat values that the parameter at `path` has when its module is constructed under this seed."""
    return _last_constructed(construct, name, seed).get_parameter(path).detach().float().flatten().numpy()


def materialize(
    model: Model, device: torch.device, dtype: torch.dtype, then: Callable[[nn.Parameter], object] = id
) -> Model:
    """Give each parameter memory, as zeros that never exist on another device or in another type.

    `then` is called on each as soon as it is made. The buffers are moved too, and the model is returned.
    """

    def allocate(_: str, outline: nn.Parameter) -> nn.Parameter:
        parameter = _placed(torch.zeros(outline.shape, dtype=dtype, device=device), placement_of(outline))
        then(parameter)
        return parameter

    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device, dtype if buffer.is_floating_point() else None))
    return _replace_parameters(model, allocate)


def _replace_parameters(model: Model, new: Callable[[str, nn.Parameter], nn.Parameter]) -> Model:
    """Replace each of the model's parameters with `new(path, parameter)`, and return the model.

    One that several modules share stays shared.
    """
    replacements = {parameter: new(path, parameter) for path, parameter in model.named_parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, replacements[parameter])
    return model


def fill(values: Tensor, start: int, read: Read) -> None:
    """Fill flat `values`, which begin at element `start`, from `read(start, stop)`, a little at a time."""
    if not len(values):
        return
    for part in values.split(_CHUNK):
        part.copy_(torch.from_numpy(read(start, start + len(part))))
        start += len(part)
        beat()


def initial_values(seed: int, name: str, placement: Placement, start: int, stop: int) -> np.ndarray:
    """Return the initial values of a parameter's flattened elements from `start` to `stop`.

    They depend on nothing but the seed and the name.
    """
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
