"""The learning rate as a function of the step, counted from 1."""

import math

from manyheads.config.optimizer import OptimizerConfig


def learning_rate(optimizer: OptimizerConfig, d_model: int, last: int, step: int) -> float:
    """Return the rate of this step, in a run of `last` steps. The width sets the paper's peak, if none is given."""
    warmup = max(optimizer.warmup_steps, 1)
    peak = optimizer.lr or ((optimizer.base_width or d_model) * warmup) ** -0.5  # as in the paper
    if step <= warmup:
        return peak * step / warmup
    if optimizer.schedule == "constant" or not optimizer.cls.follows_schedule:
        return peak
    if optimizer.schedule == "inverse_sqrt":
        return peak * math.sqrt(warmup / step)
    start = max(warmup, last * (1 - optimizer.decay_fraction))
    done = max(step - start, 0) / (last + 1 - start)  # zero would come one step after the last, so none is wasted
    return peak * (1 - done if optimizer.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2)
