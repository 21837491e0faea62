"""The fused CPU backend for a stored model. A line's result has the same bits in any batch.

In 16 bits, another order of one sum is enough to tip a search. So every product and every attention goes through a
kernel of ours that adds in one order, in which a masked key or a neighbour changes nothing.
"""

import torch
from torch import Tensor

from manyheads.backends.cpu.fused import FusedCpuBackend, attend_in_rows
from manyheads.backends.cpu.library import SUFFIXES, has_kernel
from manyheads.backends.cpu.panels import Int8PanelLinear, PanelLinear
from manyheads.backends.generic import GroupedProduct, GroupSizes, Product


class DecodingCpuBackend(FusedCpuBackend):
    """The CPU backend for decoding, whose results do not depend on the batch. It has no gradients."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`, with the tokens laid out as panels: they are fewer than the weight's rows."""
        y = PanelLinear(x)(weight).T.contiguous()
        return y if bias is None else y + bias

    def fixed_linear(self, weight: Tensor) -> Product:
        return PanelLinear(weight)

    def fixed_grouped_linear(self, weight: Tensor) -> GroupedProduct:
        products = [PanelLinear(matrix) for matrix in weight]

        def multiply(x: Tensor, bias: Tensor | None, sizes: GroupSizes) -> Tensor:
            biases = [None] * len(products) if bias is None else bias.unbind()
            groups = zip(products, x.split(list(sizes)), biases, strict=True)
            return torch.cat([product(tokens, own_bias) for product, tokens, own_bias in groups])

        return multiply

    def int8_linear(self, weight: Tensor) -> Product:
        return Int8PanelLinear(weight) if has_kernel("int8_product", weight.dtype) else super().int8_linear(weight)

    def attend_padded(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        dropout: float = 0,
        causal: bool = False,
    ) -> Tensor:
        if dropout:
            return super().attend_padded(queries, keys, values, mask, dropout, causal)
        if queries.dtype in SUFFIXES:
            return attend_in_rows(queries, keys, values, mask, causal)
        exact_mask = None if mask is None else mask.float()
        return attend_in_rows(queries.float(), keys.float(), values.float(), exact_mask, causal).to(queries.dtype)
