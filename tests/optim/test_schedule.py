"""The learning rate at each step."""

import pytest

from manyheads.config.loading import load_config
from manyheads.optim.schedule import learning_rate

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("step", [1, 100, 4000, 4001, 100_000])
def test_the_default_schedule_is_the_papers(step):
    config = load_config("base")
    rate = learning_rate(config.optimizer, config.model.d_model, config.train.steps, step)
    assert rate == pytest.approx(512**-0.5 * min(step**-0.5, step * 4000**-1.5))


@pytest.mark.parametrize(("schedule", "a_quarter_down"), [("linear", 0.75), ("cosine", 0.8536)])
def test_warm_up_hold_and_decay(schedule, a_quarter_down):
    settings = ["optimizer.lr=1", "optimizer.warmup_steps=100", "optimizer.decay_fraction=0.4", "train.steps=10000"]
    config = load_config("base", [*settings, f"optimizer.schedule={schedule}"])
    rates = [
        learning_rate(config.optimizer, config.model.d_model, config.train.steps, step)
        for step in (50, 100, 6000, 7000, 10000)
    ]
    assert rates == pytest.approx([0.5, 1, 1, a_quarter_down, 0], abs=1e-3)
    assert rates[-1] > 0
