"""Adafactor (Shazeer and Stern, 2018): a matrix keeps its mean squares by row and by column, and no momentum.

The rate is absolute, as in T5's fine-tuning. Biases and norms take AdamW, since their state is small anyway.
"""

from torch import Tensor

from manyheads.optim.adamw import AdamW

_FLOOR = 1e-30  # of a square
_FORGETTING = 0.8


class Adafactor(AdamW):
    """The optimizer that divides a matrix's gradient by the root of its mean squares, kept by row and by column."""

    whole = ("hidden", "embedding")

    def matrix_state(self, rows: int, columns: int) -> dict[str, tuple[int, ...]]:
        return {"row_squares": (rows, 1), "column_squares": (1, columns)}

    def direction(self, gradient: Tensor, state: dict[str, Tensor], count: int) -> Tensor:
        rows = state["row_squares"]
        columns = state["column_squares"]
        for axis, squares in ((1, rows), (0, columns)):
            mean = gradient.norm(dim=axis, keepdim=True).square() / gradient.shape[axis]
            squares.lerp_(mean + _FLOOR, count**-_FORGETTING)
        update = gradient.mul_((rows / rows.mean()).rsqrt()).mul_(columns.rsqrt())
        root_mean_square = update.norm(dim=1).norm() / update.numel() ** 0.5
        return update.div_(root_mean_square.clamp(min=1))
