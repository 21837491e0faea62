"""Padding a micro-batch to one of a few sizes changes no result."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.toy import LARGE_OPTIONS, random_model, random_pairs

from manyheads.backends.cpu.fused import FusedCpuBackend
from manyheads.backends.generic import Backend
from manyheads.data.examples import Examples
from manyheads.data.loader.stream import MicroBatch, StepCounts
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.batch import Batch
from manyheads.model.static_batch import StaticBatch, pass_size

pytestmark = pytest.mark.quick


class PackedWithAGpusMasks(FusedCpuBackend):
    noise = Backend.noise
    dropout = Backend.dropout
    _mask = Backend._mask


def with_a_term(output):
    output.add_loss("peak", output.logits().amax(1), weight=0.3)
    return output.cross_entropy(0.1, 0.01)


@pytest.mark.parametrize(
    "options",
    [{"output_bias": True, "start_token": "last"}, LARGE_OPTIONS, {"encoder_layers": 0, "window": 2}],
    ids=["bias", "large", "decoder alone"],
)
def test_the_loss_the_logs_and_the_gradients_are_those_without_padding(options):
    backend = PackedWithAGpusMasks()
    model = random_model(backend=backend, dropout=0.2, **options)[0].float()
    attention = AttentionBuilder.best(model.config, backend, torch.float32)
    examples = Examples.from_ids(*zip(*random_pairs(9, longest=4), strict=True))
    micro = MicroBatch(examples if model.config.encoder_layers else Examples.from_targets(examples.target), 17, 5)
    plain = Batch.of(micro, attention, (1, 2), with_a_term, StepCounts(70, 90, 1), model.config)
    static = StaticBatch.of(micro, (1, 2), StepCounts(70, 90, 1), model.config, 4, backend.device, lambda: plain)
    padded = static.unpacked(static.values, attention, with_a_term, static.sums)
    assert padded.target.count > plain.target.count

    def results(batch):
        loss = model(batch)
        return loss, batch.sums.loss, batch.sums.means, torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(results(padded), results(plain), rtol=1e-4, atol=1e-6)


@given(st.integers(1, 3000), st.integers(2, 60), st.integers(0, 9))
def test_padding_fits_in_sentences_that_have_a_token_on_each_side(sentences, longest, seed):
    lengths = np.random.default_rng(seed).integers(1, longest + 1, (sentences, 2))
    size, added = pass_size(lengths, longest)
    assert size.sentences >= sentences + added
    for tokens, count in zip(size[:2], lengths.sum(axis=0), strict=True):
        assert added <= tokens - count <= added * longest


def test_passes_of_news_take_a_few_sizes_and_under_5_percent_of_padding():
    generator = np.random.default_rng(0)
    batches = [generator.gamma(4, 7, (110, 2)).astype(np.int64) + 2 for _ in range(200)]
    batches = [lengths[lengths.cumsum(axis=0).max(axis=1) <= 3125] for lengths in batches]
    sizes = [pass_size(lengths, 256)[0] for lengths in batches]
    assert len(set(sizes)) < 40
    assert sum(lengths.sum() for lengths in batches) > 0.95 * sum(size.source + size.target for size in sizes)
