"""A run's length in steps, where its config gives it in passes over the data or in minutes."""

import math
from collections.abc import Collection

from manyheads.config.schema import Config
from manyheads.data.loader.order import Order
from manyheads.data.loader.stream import examples_a_step, steps_of_short_examples
from manyheads.data.manifest import MANIFEST_FILE
from manyheads.errors import UserError

LENGTH_KEYS = ("epochs", "minutes", "steps")


def lengths_displaced(given: Collection[str]) -> dict[str, None]:
    """Return the lengths that give way to the one among these keys of `train`, each with its unset value.

    Two lengths are refused. `steps` always has a value, so it is overruled and never unset.
    """
    lengths = [key for key in LENGTH_KEYS if key in given]
    if len(lengths) > 1:
        raise UserError(f"train.{lengths[1]} and train.{lengths[0]} each give the run's length: keep one")
    return {key: None for key in LENGTH_KEYS if lengths and key not in ("steps", *lengths)}


def with_steps_of_epochs(config: Config) -> Config:
    """Return the config with the `train.steps` that its `train.epochs` take, if it has those and its data is prepared.

    The rate's schedule needs the count in advance. So it is worked out from the mean size of some first steps.
    """
    phases = config.after(0)
    if not config.train.epochs or not all((phase.data_dir / MANIFEST_FILE).exists() for phase in phases):
        return config
    first = Order(config.data_dir, config.seed, config.resolved_data)
    steps = steps_of_short_examples(first, config.train.batch_tokens)
    epochs_left = config.train.epochs
    for phase, end in zip(phases, [*(phase.after for phase in config.phases), math.inf], strict=True):
        if steps >= end:  # the phase ends among the short examples
            continue
        order = Order(phase.data_dir, phase.seed, phase.resolved_data)
        steps_an_epoch = sum(order.per_epoch) / examples_a_step(order, phase.train.batch_tokens)
        if steps + epochs_left * steps_an_epoch <= end:
            break
        epochs_left -= (end - steps) / steps_an_epoch
        steps = end
    return config.with_steps(math.ceil(steps + epochs_left * steps_an_epoch))


def with_steps_as_timed(config: Config, begun: Config, step: int) -> Config:
    """Return the config with the steps that its `train.minutes` take, at the pace of the run that it continues.

    That run has done `step` steps. Minutes that it has spent already are refused, since its rate would never decay,
    unless it has ended, in which case it stays as it is.
    """
    minutes = config.train.minutes
    if not minutes:
        return config
    if not begun.train.minutes:
        raise UserError(
            f"train.minutes is timed as a run begins, and {begun.run_dir} has a length of {begun.train.steps} steps. "
            "Give train.steps to go on with it"
        )
    config = config.with_pace(begun.train.steps_a_minute)
    if (minutes, config.train.most_steps) == (begun.train.minutes, begun.train.most_steps):
        return config.with_steps(begun.train.steps)
    steps_a_minute = begun.train.steps_a_minute or begun.train.steps / begun.train.minutes
    timed = config.with_time_for(round(steps_a_minute * minutes))
    if timed.train.steps > step or timed.train.steps == begun.train.steps:
        return timed
    if step < begun.train.steps:
        raise UserError(
            f"that would end {begun.run_dir} at step {timed.train.steps}, and it has done step {step}. train.minutes "
            f"is the time of the whole run, and not of this launch: it was {begun.train.minutes:g}"
        )
    length = begun.train.model_dump(include={"steps", "minutes", "most_steps"})
    return config.model_copy(update={"train": config.train.model_copy(update=length)})
