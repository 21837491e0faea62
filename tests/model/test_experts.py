"""The layer of experts and its router."""

from dataclasses import replace

import pytest
import torch
from support.toy import batch_of, random_model, random_pairs

from manyheads.data.loader.stream import StepCounts
from manyheads.model.batch import Tokens
from manyheads.model.feed_forward.experts import LOAD

pytestmark = pytest.mark.quick


def experts_and_input(**options):
    layer = random_model(experts=4, **options)[0].encoder["1"].feed_forward.float()
    x = torch.randn(50, 12, generator=torch.Generator().manual_seed(0), requires_grad=True)
    return layer, x, Tokens(torch.zeros(50), torch.zeros(50))


def test_one_expert_a_token_is_transformers_switch_with_room_for_every_token():
    from transformers.models.switch_transformers import modeling_switch_transformers as switch

    ours, x, tokens = experts_and_input(bias=False)
    ours.router.bias.data.zero_()
    shape = {"d_model": 12, "d_ff": 20, "num_experts": 4, "expert_capacity": 50}
    theirs = switch.SwitchTransformersSparseMLP(switch.SwitchTransformersConfig(**shape)).eval()
    theirs.router.classifier.weight.data = ours.router.weight.data
    for number, expert in enumerate(theirs.experts.values()):
        expert.wi.weight.data = ours.up.weight.data[number]
        expert.wo.weight.data = ours.down.weight.data[number].T
    found = ours(x, tokens)
    expected = theirs(x[None])[0]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found.square().sum(), (x, ours.router.weight)),
        torch.autograd.grad(expected.square().sum(), (x, theirs.router.classifier.weight)),
    )


def test_no_token_is_dropped_when_all_want_one_expert():
    layer, x, tokens = experts_and_input()
    layer.router.bias.data[2] = 1
    hidden = (x @ layer.up.weight[2].T + layer.up.bias[2]).relu()
    torch.testing.assert_close(layer(x, tokens), hidden @ layer.down.weight[2] + layer.down.bias[2])


def test_the_routers_bias_gets_each_experts_excess_load_as_its_gradient():
    model, _ = random_model(experts=4)
    pairs = random_pairs(8)
    tokens = sum(len(source) + 1 for source, _ in pairs)
    model(batch := batch_of(pairs, step=StepCounts(tokens, 1, 1))).backward()
    loads = batch.sums.means[f"{LOAD}/encoder.01"]
    assert loads.sum() == pytest.approx(1) and loads.std() > 0.01
    gradient = model.encoder["1"].feed_forward.router.bias.grad
    torch.testing.assert_close(1e3 * gradient, loads - 1 / 4, rtol=0, atol=1e-3 / 4)


@pytest.mark.parametrize("experts", [2, 3, 4])
def test_an_even_load_leaves_more_of_a_gradient_than_rounding_does(experts):
    router = random_model(experts=experts)[0].encoder["1"].feed_forward.router
    (gradient,) = torch.autograd.grad(router.balance(torch.ones(experts)), router.bias)
    assert gradient.abs().min() > 1e-4 and abs(gradient.sum()) < 1e-6


def test_the_router_works_in_fp32_under_bf16():
    layer, x, _ = experts_and_input()
    router = layer.router.bfloat16()
    x = x.bfloat16()
    expected = (x.double() @ router.weight.double().T + 128 * router.bias.double()).softmax(1)
    torch.testing.assert_close(router(x), expected.float())


def test_a_dummy_batch_is_spread_over_the_experts_though_its_tokens_are_alike():
    layer, x, tokens = experts_and_input()
    layer.up.register_forward_pre_hook(lambda _, given: counts.append(given[1]))
    counts = []
    for share in (1, 0):
        layer(x[:1].expand(48, -1), replace(tokens, ids=torch.zeros(48), share=share))
    assert (max(counts[0]), counts[1]) == (48, [12] * 4)
