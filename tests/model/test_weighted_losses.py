"""Label weights, and log-probabilities of whole sequences, against torch's own cross-entropy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.toy import ATTENTION, random_model, random_pairs

from manyheads.data.examples import Examples, Sentences
from manyheads.data.loader.stream import MicroBatch
from manyheads.model.batch import Batch

pytestmark = pytest.mark.quick

EXAMPLES = Examples.from_ids(*zip(*random_pairs(60), strict=True))  # more labels than a chunk has
WEIGHTS = np.random.default_rng(0).choice(np.float32([0, 0.5, 1, 3]), len(EXAMPLES.labels))
WEIGHTED = EXAMPLES.with_arrays(label_weights=Sentences(WEIGHTS, EXAMPLES.target.lengths))


def assert_same_loss_and_gradients(loss, formula):
    model, _ = random_model(output_bias=True)
    found, expected = (model(Batch.of(MicroBatch(WEIGHTED), ATTENTION, loss=each)) for each in (loss, formula))
    torch.testing.assert_close(found, expected)
    parameters = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(found, parameters), torch.autograd.grad(expected, parameters))


def test_cross_entropy_counts_each_label_by_its_weight():
    def formula(output):
        logits = output.logits()
        losses = F.cross_entropy(logits, output.labels, label_smoothing=0.1, reduction="none")
        return ((losses + 0.01 * logits.logsumexp(1) ** 2) * torch.from_numpy(WEIGHTS)).sum()

    assert_same_loss_and_gradients(lambda output: output.cross_entropy(0.1, 0.01), formula)


def test_a_sequences_log_probability_is_the_weighted_sum_of_its_labels():
    def formula(output):
        by_label = -F.cross_entropy(output.logits(), output.labels, reduction="none") * torch.from_numpy(WEIGHTS)
        return sum(part.sum() ** 2 for part in by_label.split(EXAMPLES.target.lengths.tolist()))

    assert_same_loss_and_gradients(lambda output: output.sequence_log_probabilities().square().sum(), formula)
