"""A run's length in steps, where its config gives it in passes over the data."""

import math

from manyheads.config.schema import Config
from manyheads.data.loader.order import Order
from manyheads.data.loader.stream import examples_a_step
from manyheads.data.manifest import MANIFEST_FILE


def with_steps_of_epochs(config: Config) -> Config:
    """Return the config with the `train.steps` that its `train.epochs` take, if it has those and its data is prepared.

    The rate's schedule needs the count in advance. So it is worked out from the mean size of some first steps.
    """
    phases = config.after(0)
    if not config.train.epochs or not all((phase.data_dir / MANIFEST_FILE).exists() for phase in phases):
        return config
    steps = 0
    epochs_left = config.train.epochs
    for phase, end in zip(phases, [*(phase.after for phase in config.phases), math.inf], strict=True):
        order = Order(phase.data_dir, phase.seed, phase.resolved_data)
        steps_an_epoch = sum(order.per_epoch) / examples_a_step(order, phase.train.batch_tokens)
        if steps + epochs_left * steps_an_epoch <= end:
            break
        epochs_left -= (end - steps) / steps_an_epoch
        steps = int(end)
    steps += math.ceil(epochs_left * steps_an_epoch)
    return config.model_copy(update={"train": config.train.model_copy(update={"steps": steps})})
