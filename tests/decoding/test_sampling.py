"""Sampling, against transformers' warpers."""

from collections import Counter

import pytest
import torch
from support.decoding import sampled, uncached
from support.toy import random_model
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from manyheads.data.tokenizers.base import EOS


@pytest.mark.parametrize("settings", [{"temperature": 1}, {"temperature": 0.5, "top_k": 3}, {"top_p": 0.6}], ids=str)
def test_samples_come_as_often_as_transformers_warpers_say(settings):
    model, weights = random_model(vocab_size=9, encoder_layers=1, decoder_layers=1)
    warpers = {"temperature": TemperatureLogitsWarper, "top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}

    def chances(target):
        scores = uncached(weights, model, [4, 5], target)[-1:]
        scores[:, : EOS + (not target)] = -torch.inf
        for key, value in settings.items():
            scores = warpers[key](float(value) if key == "temperature" else value)(None, scores)
        return scores[0].softmax(-1).tolist()

    expected = {
        (first, second)[: 2 - (second == EOS)]: chance * then
        for first, chance in enumerate(chances([]))
        for second, then in enumerate(chances([first]))
        if chance * then
    }
    found, _ = sampled(model, [[4, 5], [6]], [3, 2], 3000, **settings)
    counts = Counter(tuple(hypothesis.ids) for hypothesis in found)
    assert set(counts) <= set(expected)
    assert {ids: counts[ids] / 3000 for ids in expected} == pytest.approx(expected, abs=0.025)
    ids, score = found[0]
    total = uncached(weights, model, [4, 5], ids)[range(len(ids) + 1), [*ids, EOS]].sum().item()
    assert score == pytest.approx(total / ((6 + len(ids)) / 6) ** 0.6, abs=1e-5)
