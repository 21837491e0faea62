"""Asking each class that a config chooses whether the rest of the config suits it."""

from manyheads.config.choice import CallbackChoice, SeamChoice
from manyheads.config.schema import Config
from manyheads.config.seams import CALLBACKS


def check_parts(config: Config) -> None:
    """Raise a `UserError` if two of the chosen parts cannot work together.

    It imports their classes, and with them torch, so loading a config leaves this out. Only the task is asked then.
    """
    for choice in chosen_parts(config):
        choice.check(config)


def chosen_parts(config: Config) -> list[SeamChoice]:
    """Return the config's choices at each seam but the task's, each once."""
    choices: list[SeamChoice] = [*config.resolved_model().position_encodings.values()]
    for layer in config.model.layers:
        choices += [layer.kind, layer.attention, layer.feed_forward]
    choices += [config.train.loss, config.optimizer, config.data.vocab_type]
    choices += config.score.metrics_beside(config.task.cls.metrics)
    choices += callback_choices(config)
    return list({(type(choice), choice.name): choice for choice in choices}.values())


def callback_choices(config: Config) -> list[CallbackChoice]:
    """Return the config's callbacks and then the built-in ones, which always run and log what the others have added."""
    own = [choice for choice in config.train.callbacks if choice.name not in CALLBACKS.built_in]
    return [*own, *(CallbackChoice(name=name) for name in CALLBACKS.built_in)]
