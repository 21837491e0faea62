"""LoRA (Hu et al., 2021): a frozen matrix gains `scale * b @ a`, of a low rank. Each projection has its own pair.

The factor on the side that a tensor group splits is split with it. The other is whole on each rank.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manyheads.config.model import LoraConfig
from manyheads.parallel.names import is_among
from manyheads.parallel.parameters import ZEROS, Init, new_parameter, placement_of
from manyheads.parallel.tensor import Matrix, copy_to_group


class Factors(nn.Module):
    """The two low-rank matrices of one projection.

    `a` is [rank, inputs], or the reverse if the matrix `is_transposed`. `b` is [outputs, rank].
    """

    def __init__(self, inputs: int, outputs: int, rank: int, matrix: Matrix) -> None:
        super().__init__()
        init = Init("uniform", (inputs**-0.5,))  # as in PEFT
        if matrix.is_transposed:
            self.a = new_parameter((inputs, rank), init, matrix.group)
            self.b = new_parameter((outputs, rank), ZEROS)
        else:
            self.a = new_parameter((rank, inputs), init)
            self.b = new_parameter((outputs, rank), ZEROS, matrix.group)


class Adapter(nn.Module):
    """The LoRA factors of all the adapted projections of a fused matrix, which it applies in two products."""

    def __init__(self, matrix: Matrix, parts: dict[str, int], adapted: list[str], lora: LoraConfig) -> None:
        super().__init__()
        self.group = matrix.group
        self.backend = matrix.backend
        self.is_transposed = matrix.is_transposed
        self.parts = parts
        self.adapted = adapted
        self.rank = lora.rank
        self.scale = lora.scale
        rows, columns = placement_of(matrix.weight).shape
        outputs = columns if matrix.is_transposed else rows
        inputs = rows if matrix.is_transposed else columns
        for part in adapted:
            part_outputs = outputs * parts[part] // sum(parts.values())
            self.add_module(part, Factors(inputs, part_outputs, lora.rank, matrix))

    def forward(self, x: Tensor, add_to: Tensor | None = None) -> Any:
        """Add LoRA's term for x to `add_to` in place, and return that.

        Without `add_to`, return the two matrices whose `linear` is that term.
        """
        a = torch.cat([getattr(self, part).a for part in self.adapted])
        b = self._interleaved() * self.scale
        if self.is_transposed:
            a = a.T
            b = copy_to_group(b, self.group)
        else:
            a = copy_to_group(a, self.group)
        low = self.backend.linear(x, a)
        return (low, b) if add_to is None else self.backend.add_linear_(add_to, low, b)

    def _interleaved(self) -> Tensor:
        """Return all the `b` factors as one matrix, with each in its projection's rows and in columns of its own.

        It is [this rank's outputs, rank x adapted projections], and zero elsewhere.
        """
        if len(self.parts) == 1:
            return getattr(self, self.adapted[0]).b
        width = self.rank * len(self.adapted)
        blocks = {}
        for number, part in enumerate(self.adapted):
            b = getattr(self, part).b.view(-1, self.parts[part], self.rank)
            blocks[part] = F.pad(b, (number * self.rank, width - (number + 1) * self.rank))
        rows = [blocks[part] if part in blocks else b.new_zeros(len(b), n, width) for part, n in self.parts.items()]
        return torch.cat(rows, 1).flatten(0, 1)


def add_adapters(sublayer: nn.Module, name: str, lora: LoraConfig) -> None:
    """Give an `Adapter` to each matrix of the sublayer called `name` that has a projection among LoRA's targets."""
    for path, matrix in list(sublayer.named_modules(prefix=name)):
        if isinstance(matrix, Matrix):
            owner, _, matrix_name = path.rpartition(".")
            parts = matrix.parts or {matrix_name: 1}
            if adapted := [part for part in parts if is_target(f"{owner}.{part}", lora.targets)]:
                matrix.lora = Adapter(matrix, parts, adapted, lora)


def is_target(projection: str, targets: tuple[str, ...]) -> bool:
    """Return whether a projection is among the targets, each a part of the model or the end of a projection's name."""
    return is_among(projection, [*targets, *(f"*.{target}" for target in targets)])


def is_factor(parameter: str) -> bool:
    """Return whether the parameter of this name is one of LoRA's factors."""
    return ".lora." in parameter


def projection_of(factor: str) -> str:
    """Return the name of the projection that a factor adapts.

    For `encoder.0.self_attention.qkv.lora.key.a` it is `encoder.0.self_attention.key`.
    """
    matrix, _, rest = factor.partition(".lora.")
    sublayer, _, _ = matrix.rpartition(".")
    part, _, _ = rest.partition(".")
    return f"{sublayer}.{part}"
