"""Products in fp8: their rounding, and their flags beside torchao's."""

from dataclasses import replace

import pytest
import torch

from manyheads.backends.generic import GENERIC

pytestmark = pytest.mark.quick


def test_fp8s_products_have_the_flags_that_torchaos_own_layer_has():
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    recipe = replace(Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"), emulate=True)
    assert GENERIC.fp8_linear()._settings[0] == Float8Linear(16, 16, config=recipe).linear_mm_config


def test_fp8_rounds_each_token_and_each_row_of_weights_by_itself_and_leaves_their_gradient_whole():
    def rounded(rows):
        scale = 2 ** (448 / rows.abs().amax(1, keepdim=True)).log2().floor()
        return (rows * scale).to(torch.float8_e4m3fn).float() / scale

    torch.manual_seed(0)
    x = (torch.randn(7, 32) * torch.logspace(-6, 6, 7)[:, None]).requires_grad_()
    weight = torch.randn(48, 32, requires_grad=True)
    grad = torch.randn(7, 48)
    found = GENERIC.fp8_linear()(x, weight)
    torch.testing.assert_close(found, rounded(x) @ rounded(weight).T, rtol=1e-4, atol=0)
    assert 0.01 < ((found - x @ weight.T).norm(dim=1) / found.norm(dim=1)).max() < 0.06
    torch.testing.assert_close(torch.autograd.grad(found, weight, grad)[0], grad.T @ x)
