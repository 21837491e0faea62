"""Settings that are each valid, but together not what was meant. They are checked before a run begins."""

import logging
from collections.abc import Collection, Iterable

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.starting_weights import taken_over
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import Corpus
from manyheads.errors import UserError
from manyheads.model.description import describe
from manyheads.parallel.names import is_among
from manyheads.wording import plural

log = logging.getLogger(__name__)


def check_warm_up(config: Config) -> None:
    if (warm_up := config.optimizer.warmup_steps) > (steps := config.train.steps):
        log.warning(
            "optimizer.warmup_steps=%d is longer than train.steps=%d, so the learning rate reaches only %.2g%% of its "
            "peak. Unless the run is to be continued, shorten the warm-up",
            *(warm_up, steps, 100 * steps / warm_up),
        )


def check_tags(config: Config, held_out: list[Corpus], start: ModelFolder | None) -> None:
    data = config.data
    known = sorted({*data.tags, *(start.tags if start else [])})
    for corpus in held_out:
        if (tag := corpus.entry.tag) and tag not in known and (known or not start):
            raise UserError(
                f"{corpus.key} has the tag {tag}, which the model is not trained with. "
                + (f"The tags are {', '.join(known)}" if known else "No corpus of data.train has a tag")
            )
        if not tag and data.train and all(entry.tag for entry in data.train):
            log.warning("Every corpus of data.train has a tag, and %s has none", corpus.key)
    if start and start.tags and (new := [tag for tag in data.tags if tag not in start.tags]):
        log.warning("train.init_from has the tags %s, so these are new: %s", ", ".join(start.tags), ", ".join(new))


def check_freeze(config: Config, start: ModelFolder) -> None:
    """Against the model that is trained, which may lack a stack of the one it starts from, or have more."""
    if not (patterns := config.train.freeze):
        return
    labels = (len(start.card.labels) or 1) if config.task.cls.has_labels else 0  # the data has not shown them yet
    shapes = describe(config.with_labels(labels).model, start.card.vocab_size).shapes
    _check_parts("train.freeze", patterns, shapes)
    if (frozen := {name for name in shapes if is_among(name, patterns)}) == shapes.keys():
        raise UserError("train.freeze leaves nothing to train")
    if new := sorted(frozen - taken_over(start, shapes, has_its_labels=True)):
        log.warning(
            "train.freeze keeps %s that train.init_from lacks at their initial values, such as %s",
            *(plural(len(new), "tensor"), new[0]),
        )


def check_groups(config: Config) -> None:
    """Only the parameters' names matter here, so any vocabulary and count of labels will do."""
    for number, group in enumerate(config.optimizer.groups):
        model = config.with_labels(int(config.task.cls.has_labels)).model
        _check_parts(f"optimizer.groups.{number}", group.parts, describe(model, config.data.vocab_size).shapes)


def _check_parts(key: str, parts: Iterable[str], names: Collection[str]) -> None:
    for part in parts:
        if not any(is_among(name, [part]) for name in names):
            known = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
            raise UserError(
                f"{key}: no parameter is named {part}. This run's model has {known}, "
                "and names within them such as encoder.0 or *.feed_forward"
            )
