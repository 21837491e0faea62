"""Products in 8 bits, by torchao. This has run only in torchao's emulation, and never on a GPU.

Each token has a scale of its own, so a token rounds alike whatever else is in its micro-batch. The weights' gradients
are sums over tokens, and stay in 16 bits.
"""

import logging
from importlib.util import find_spec

import torch.nn.functional as F
from torch import Tensor

from manyheads.errors import UserError

_MULTIPLE = 16  # of a matrix's sides, which the kernels need


def check_is_installed() -> None:
    """Refuse to go on if torchao, which fp8 needs, is not installed."""
    if not find_spec("torchao"):
        raise UserError("train.fp8 needs torchao: pip install torchao")


class Fp8Linear:
    """A `Backend.linear` that multiplies in 8 bits. An emulation rounds as the kernels do, and is slower than 16."""

    def __init__(self, emulate: bool) -> None:
        check_is_installed()
        logging.getLogger("torchao").setLevel(logging.ERROR)  # it warns of each kernel of its own that it cannot load
        from torchao.float8 import Float8LinearConfig, LinearMMConfig, ScaledMMConfig
        from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

        recipe = Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp")
        self._matmul = matmul_with_hp_or_float8_args
        products = [
            ScaledMMConfig(emulate=emulate, use_fast_accum=product.use_fast_accum, pad_inner_dim=recipe.pad_inner_dim)
            for product in (recipe.gemm_config_output, recipe.gemm_config_grad_input, recipe.gemm_config_grad_weight)
        ]
        self._settings = LinearMMConfig(*products), recipe

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`, in 8 bits unless a side of the weight is no multiple of 16."""
        if weight.shape[0] % _MULTIPLE or weight.shape[1] % _MULTIPLE:
            return F.linear(x, weight, bias)
        y = self._matmul.apply(x, weight.T, *self._settings)
        return y if bias is None else y + bias
