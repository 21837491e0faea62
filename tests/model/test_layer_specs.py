"""Layers that differ from one another, and positions of a user's own."""

from itertools import cycle

import pytest
import torch
from support import reference
from support.toy import batch_of, random_model, random_pairs
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from examples.alibi import Alibi
from manyheads.backends.generic import GENERIC
from manyheads.config.loading import load_config
from manyheads.config.resolved import ModelSpec
from manyheads.data.examples import Sentences
from manyheads.data.tokenizers.base import BOS
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.inference import Decoding, Inference
from manyheads.model.positions.base import PositionSite
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import ALONE

pytestmark = pytest.mark.quick


def attention_for(model):
    return AttentionBuilder.best(model.config, GENERIC, torch.float64)


def masks_in_turn(windows, heads):
    """The reference asks for a mask for each head of each self-attention, one layer after another."""
    coming = cycle([window for window in windows for _ in range(heads)])

    def may_see(length, causal):
        places = torch.arange(length)
        return (places - places[:, None]).abs() <= (next(coming) or length)

    return may_see


def test_a_list_of_windows_is_repeated_over_each_stack():
    overrides = ["model.window=[4, null]", "model.encoder_layers=3", "model.decoder_layers=2", "model.experts=2"]
    layers = load_config("base", overrides).model.layers
    assert [layer.name for layer in layers] == ["encoder.0", "encoder.1", "encoder.2", "decoder.0", "decoder.1"]
    assert [layer.window for layer in layers] == [4, None, 4, 4, None]
    assert [layer.has_experts for layer in layers] == [False, True, False, False, True]


@pytest.mark.parametrize("positions", ["sinusoidal", "relative"])
@pytest.mark.parametrize("windows", [(2, None), (5, 1)], ids=str)
def test_each_layer_attends_within_its_own_window(windows, positions):
    model, weights = random_model(window=windows, block_size=4, positions=positions)
    pairs = random_pairs(3, longest=25)
    found = model(batch_of(pairs, attention_for(model)))
    expected = reference.summed_loss(weights, model.config, pairs, 0, may_see=masks_in_turn(windows, heads=3))
    torch.testing.assert_close(found, expected)
    (found + expected).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad[: len(weights[name])], weights[name].grad, msg=name)


@pytest.mark.parametrize("positions", ["relative", "examples.alibi:Alibi"])
def test_decoding_with_a_cache_keeps_to_each_layers_window(positions):
    model, _ = random_model(window=(2, None), block_size=4, positions=positions)
    inference = Inference(model, Grid(), attention_for(model))
    source = list(range(4, 15))
    target = list(range(28, 12, -1))
    with torch.no_grad():
        expected = inference.log_probabilities(batch_of([(source, target)], inference.attention))
    decoding = Decoding(inference, Sentences.from_ids([source]))
    steps = [decoding.step(torch.tensor([token]), torch.tensor([0])) for token in (BOS, *target)]
    torch.testing.assert_close(torch.cat(steps), expected)


def test_the_alibi_example_gives_the_attention_of_blooms():
    alibi = Alibi(PositionSite("target", ModelSpec(heads=8), ALONE), Alibi.Settings())
    places = torch.arange(6)
    future = torch.full((6, 6), -torch.inf).triu(1)
    ours = alibi(None, lambda: places - places[:, None])
    blooms = build_alibi_tensor(torch.ones(1, 6), 8, torch.float32)
    torch.testing.assert_close((ours + future).softmax(-1), (blooms + future).softmax(-1))
