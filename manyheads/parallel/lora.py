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
    """`a` is [rank, inputs], or the reverse if the matrix `is_transposed`. `b` is [outputs, rank]."""

    def __init__(self, inputs: int, outputs: int, rank: int, matrix: Matrix) -> None:
        super().__init__()
        init = Init("uniform", (inputs**-0.5,))  # as in PEFT
        if matrix.is_transposed:
            self.a, self.b = new_parameter((inputs, rank), init, matrix.group), new_parameter((outputs, rank), ZEROS)
        else:
            self.a, self.b = new_parameter((rank, inputs), init), new_parameter((outputs, rank), ZEROS, matrix.group)


class Adapter(nn.Module):
    """For all the projections of a fused matrix, in two products."""

    def __init__(self, matrix: Matrix, parts: dict[str, int], adapted: list[str], lora: LoraConfig) -> None:
        super().__init__()
        self.group, self.backend, self.is_transposed = matrix.group, matrix.backend, matrix.is_transposed
        self.parts, self.adapted, self.rank, self.scale = parts, adapted, lora.rank, lora.scale
        outputs, inputs = placement_of(matrix.weight).shape[:: -1 if matrix.is_transposed else 1]
        for part in adapted:
            self.add_module(part, Factors(inputs, outputs * parts[part] // sum(parts.values()), lora.rank, matrix))

    def forward(self, x: Tensor, add_to: Tensor | None = None) -> Any:
        """Without `add_to`, the two matrices whose `linear` is to be added."""
        a = torch.cat([getattr(self, part).a for part in self.adapted])
        b = self._interleaved() * self.scale
        a, b = (a.T, copy_to_group(b, self.group)) if self.is_transposed else (copy_to_group(a, self.group), b)
        low = self.backend.linear(x, a)
        return (low, b) if add_to is None else self.backend.add_linear_(add_to, low, b)

    def _interleaved(self) -> Tensor:
        """[this rank's outputs, all the ranks side by side], with each `b` in its projection's rows."""
        if len(self.parts) == 1:
            return getattr(self, self.adapted[0]).b
        width, blocks = self.rank * len(self.adapted), {}
        for number, part in enumerate(self.adapted):
            b = getattr(self, part).b.view(-1, self.parts[part], self.rank)
            blocks[part] = F.pad(b, (number * self.rank, width - (number + 1) * self.rank))
        rows = [blocks[part] if part in blocks else b.new_zeros(len(b), n, width) for part, n in self.parts.items()]
        return torch.cat(rows, 1).flatten(0, 1)


def add_adapters(sublayer: nn.Module, name: str, lora: LoraConfig) -> None:
    for path, matrix in list(sublayer.named_modules(prefix=name)):
        if isinstance(matrix, Matrix):
            owner, _, own = path.rpartition(".")
            parts = matrix.parts or {own: 1}
            if adapted := [part for part in parts if is_target(f"{owner}.{part}", lora.targets)]:
                matrix.lora = Adapter(matrix, parts, adapted, lora)


def is_target(projection: str, targets: tuple[str, ...]) -> bool:
    """A target is a part of the model, or the end of a projection's name."""
    return is_among(projection, [*targets, *(f"*.{target}" for target in targets)])


def is_factor(parameter: str) -> bool:
    return ".lora." in parameter


def projection_of(factor: str) -> str:
    """`encoder.0.self_attention.key` for `encoder.0.self_attention.qkv.lora.key.a`"""
    matrix, _, rest = factor.partition(".lora.")
    return f"{matrix.rpartition('.')[0]}.{rest.partition('.')[0]}"
