"""R-Drop and distillation against their formulas under autograd."""

import pytest
import torch
import torch.nn.functional as F
from support.toy import ATTENTION, inference, random_model, random_pairs

from manyheads.backends.generic import GENERIC
from manyheads.config.loading import load_config
from manyheads.data.examples import Examples
from manyheads.data.loader.stream import MicroBatch
from manyheads.model.batch import Batch

pytestmark = pytest.mark.quick


PAIRS = random_pairs(120)  # several of the loss's chunks
MICRO = MicroBatch(Examples.from_ids(*zip(*PAIRS, strict=True)))


def loss_of(*overrides):
    train = load_config("tiny", overrides).train
    return train.loss.build(train)


def assert_equals_the_formula(micro, loss, formula, monkeypatch):
    monkeypatch.setattr(GENERIC, "loss_chunk_logits", 1)
    model = random_model(dropout=0.3)[0]
    fused, plain = (model(Batch.of(micro, ATTENTION, (1, 1), each)) for each in (loss, formula))
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(*(torch.autograd.grad(total, list(model.parameters())) for total in (fused, plain)))


def test_r_drop_is_the_papers_formula(monkeypatch):
    def formula(output):
        logits = output.logits()
        sentences = logits.log_softmax(1).split(output.examples.target.lengths.tolist())
        p = torch.cat(sentences[::2])
        q = torch.cat(sentences[1::2])
        both = F.kl_div(p, q, reduction="sum", log_target=True) + F.kl_div(q, p, reduction="sum", log_target=True)
        assert both > 1
        return F.cross_entropy(logits, output.labels, reduction="sum", label_smoothing=0.1) + 3 * both / 2

    loss = loss_of("train.loss=r_drop", "train.loss.alpha=3")
    assert_equals_the_formula(MICRO.as_sequences(loss.copies), loss, formula, monkeypatch)


@pytest.mark.parametrize("weight", [0.3, 1])
def test_distillation_is_the_divergence_from_the_teacher_without_dropout(monkeypatch, weight):
    teacher = inference(random_model(seed=1, d_model=18, decoder_layers=1, dropout=0.5)[0].eval())

    def formula(output):
        logits = output.logits()
        wanted = teacher.model(Batch.of(MICRO, ATTENTION), None, lambda v, x: v.times(x))
        divergence = F.kl_div(logits.log_softmax(1), wanted[:, :29].detach().softmax(1), reduction="sum")
        cross_entropy = F.cross_entropy(logits, output.labels, reduction="sum", label_smoothing=0.1)
        return weight * divergence + (1 - weight) * cross_entropy

    loss = loss_of(f"train.loss={{name: distillation, teacher: none, weight: {weight}}}")
    loss._inference = teacher
    assert_equals_the_formula(MICRO, loss, formula, monkeypatch)
