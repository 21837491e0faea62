"""Asking each class that a config chooses whether the rest of the config suits it."""

from manyheads.config.choice import CallbackChoice, SeamChoice
from manyheads.config.schema import Config
from manyheads.config.seams import CALLBACKS
from manyheads.errors import UserError


def check_parts(config: Config) -> None:
    """Raise a `UserError` if two of the chosen parts cannot work together.

    It imports their classes, and with them torch, so loading a config leaves this out. Only the task is asked then.
    """
    check_model_parts(config)
    metrics = config.score.metrics_beside(config.task.cls.metrics)
    for choice in (config.train.loss, config.data.vocab_type, *metrics, *callback_choices(config)):
        _ask(choice, config)


def check_model_parts(config: Config) -> None:
    """Ask only the layers, the positions and the optimizer. That is enough for a plan, and needs no files."""
    choices: list[SeamChoice] = [*config.resolved_model().position_encodings.values(), config.optimizer]
    for layer in config.model.layers:
        choices += [layer.kind, layer.attention, layer.feed_forward]
    for choice in dict.fromkeys(choices):
        _ask(choice, config)


def _ask(choice: SeamChoice, config: Config) -> None:
    """Run a class's check. A ValueError counts as a refusal, as it does for a task."""
    try:
        choice.check(config)
    except ValueError as error:
        raise UserError(f"{choice.seam.key}={choice}: {error}") from None


def callback_choices(config: Config) -> list[CallbackChoice]:
    """Return the config's callbacks and then the built-in ones, which always run and log what the others have added."""
    own = [choice for choice in config.train.callbacks if choice.name not in CALLBACKS.built_in]
    return [*own, *(CallbackChoice(name=name) for name in CALLBACKS.built_in)]
