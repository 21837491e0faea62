"""Each optimizer against another implementation, and each parameter's rate and decay."""

import pytest
import torch
from schedulefree import AdamWScheduleFree

from manyheads.config.checks import check_parts
from manyheads.config.loading import load_config
from manyheads.errors import UserError
from manyheads.model.description import describe
from manyheads.optim.schedule import learning_rate
from manyheads.optim.update_rule import UpdateRule
from manyheads.workflow.settings import check_groups

pytestmark = pytest.mark.quick


SETTINGS = ["optimizer.lr=0.01", "optimizer.warmup_steps=4", "optimizer.weight_decay=0.2"]
HIDDEN = "encoder.0.feed_forward.up.weight"


def treatments(*overrides):
    config = load_config("tiny", overrides)
    return {
        name: UpdateRule(config.optimizer, config.model, config.train).treatment(name, each)
        for name, each in describe(config.resolved_model(), 100).placements.items()
    }


def descend(overrides, theirs, shape, precision="fp32"):
    """Twelve steps on a matrix by each, with gradients of very different sizes. Returns both moves, and our state."""
    config = load_config("tiny", [*SETTINGS, *overrides])
    rule = UpdateRule(config.optimizer, config.model, config.train, precision)
    treatment = treatments(*SETTINGS, *overrides)[HIDDEN]
    generator = torch.Generator()
    start = torch.randn(shape, generator=generator.manual_seed(0))
    ours = start.clone()
    other = torch.nn.Parameter(start.clone())
    optimizer = theirs([other])
    state = {name: start.flatten() * (name == "average") for name in rule.state(treatment)}
    whole = {name: torch.zeros(size) for name, size in rule.optimizer.matrix_state(*shape).items()}
    for step in range(1, 13):
        noise = torch.randn(shape, generator=generator) * torch.randn(shape[1], generator=generator).exp() * step
        gradient, other.grad, lr = (
            ours + noise,
            other.data + noise,
            learning_rate(config.optimizer, config.model.d_model, config.train.steps, step),
        )
        if treatment.is_whole:
            gradient = rule.optimizer.direction(gradient, whole, step)
        rule.step([ours.view(-1)], [gradient.view(-1)], [state], lr, treatment, step)
        if rule.optimizer.follows_schedule:
            optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    return ours - start, other.data - start, state, optimizer


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.005), ("fp32", 0.03)])  # torch's is always in bf16
def test_muon_is_torchs(shape, precision, tolerance):
    def theirs(parameters):
        return torch.optim.Muon(parameters, weight_decay=0.2, adjust_lr_fn="match_rms_adamw")

    ours, other, *_ = descend(["optimizer=muon"], theirs, shape, precision)
    assert (ours - other).norm() < tolerance * other.norm()


def test_adafactor_is_that_of_transformers():
    from transformers.optimization import Adafactor

    def theirs(parameters):
        return Adafactor(parameters, 1.0, weight_decay=0.2, scale_parameter=False, relative_step=False)

    torch.testing.assert_close(*descend(["optimizer=adafactor"], theirs, (24, 40))[:2], rtol=1e-4, atol=1e-6)


def test_schedule_free_is_its_authors():
    def theirs(parameters):
        optimizer = AdamWScheduleFree(parameters, 0.01, (0.9, 0.98), 1e-9, weight_decay=0.2, warmup_steps=4)
        optimizer.train()
        return optimizer

    ours, other, state, optimizer = descend(["optimizer=schedule_free"], theirs, (24, 40))
    torch.testing.assert_close(ours, other, rtol=1e-4, atol=1e-5)
    optimizer.eval()
    torch.testing.assert_close(state["average"], optimizer.param_groups[0]["params"][0].flatten())


def test_muon_takes_the_layers_matrices_and_adafactor_all_matrices():
    muon, adafactor = (treatments(f"optimizer={name}") for name in ("muon", "adafactor"))
    names = (HIDDEN, "embeddings.shared.weight", "encoder.0.feed_forward.up.bias")
    assert [(muon[name].is_whole, adafactor[name].is_whole) for name in names] == [(1, 1), (0, 1), (0, 0)]


def test_groups_set_rates_and_decay_and_the_later_one_holds():
    groups = "[{parts: encoder, lr_scale: 0.5, weight_decay: 0.3}, {parts: ['*.bias', embeddings], weight_decay: 0}]"
    found = treatments(*SETTINGS, f"optimizer.groups={groups}")
    expected = {
        HIDDEN: (0.5, 0.3),
        "encoder.0.feed_forward.up.bias": (0.5, 0),
        "encoder_norm.weight": (0.5, 0.3),
        "embeddings.shared.weight": (1, 0),
        "decoder.0.feed_forward.up.weight": (1, 0.2),
        "decoder_norm.weight": (1, 0),
    }
    assert {name: found[name][:2] for name in expected} == expected


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optimizer.groups={parts: enocder, lr_scale: 2}"], "optimizer.groups.0: no parameter is named enocder"),
        (["optimizer=schedule_free", "optimizer.ema_decay=0.99"], "averages the weights itself"),
        (["optimizer=muon", "optimizer.steps=3"], "muon has no setting steps"),
        (["data.both_directions=2", "data.prefix=de"], "would put the prefix or a tag in the targets"),
        (["data.both_directions=2", "task=parsing"], "data.both_directions is not for task=parsing"),
    ],
)
def test_a_mistake_is_named(overrides, words):
    with pytest.raises(UserError, match=words):
        config = load_config("tiny", overrides)
        check_parts(config)
        check_groups(config)
