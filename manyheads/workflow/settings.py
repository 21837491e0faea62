"""Settings that are each valid, but together not what was meant. They are checked before a run begins."""

import logging
from collections.abc import Collection, Iterable

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.data import DataConfig
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import Corpus
from manyheads.data.corpora.languages import code_for
from manyheads.data.examples import GROUP_SIZES, LABEL_WEIGHTS
from manyheads.errors import UserError
from manyheads.model.description import describe
from manyheads.optim.update_rule import is_frozen
from manyheads.parallel.lora import is_factor, is_target, projection_of
from manyheads.parallel.names import is_among

log = logging.getLogger(__name__)


def check_warm_up(config: Config) -> None:
    """Warn if the warm-up is longer than the whole run."""
    warm_up = config.optimizer.warmup_steps
    steps = config.train.steps
    if warm_up > steps:
        log.warning(
            "optimizer.warmup_steps=%d is longer than train.steps=%d, so the learning rate reaches only %.2g%% of its "
            "peak. Unless the run is to be continued, shorten the warm-up",
            warm_up,
            steps,
            100 * steps / warm_up,
        )


def check_tags(data: DataConfig, held_out: list[Corpus], start: ModelFolder | None) -> None:
    """Refuse a held-out corpus with a tag that training lacks, or without one where training always has one.

    Tags that are new to the starting model are logged.
    """
    known = sorted({*data.tags, *(start.tags if start else [])})
    for corpus in held_out:
        unknown = next((tag for tag in corpus.tags if tag not in known), None)
        if unknown and (known or not start):
            advice = f"The tags are {', '.join(known)}" if known else "No corpus of data.train has a tag"
            raise UserError(f"{corpus.key} has the tag {unknown}, which the model is not trained with. {advice}")
        if not corpus.tags and data.always_has_a_tag:
            raise UserError(f"every corpus of data.train has a tag, so give {corpus.key} one too: {', '.join(known)}")
    if start and start.tags:
        new = [tag for tag in data.tags if tag not in start.tags]
        if new:
            log.info("train.init_from has the tags %s, so these are new: %s", ", ".join(start.tags), ", ".join(new))


def check_languages(prefix: str | None, corpora: list[Corpus], start: ModelFolder) -> None:
    """Refuse a corpus in a language that the starting model lacks, or with neither a tag nor a prefix if it needs one.

    A multilingual import must be told the languages of each corpus, in one way or the other.
    """
    check_languages_are_known(corpora, start)
    untagged = [corpus.key for corpus in corpora if not corpus.tags]
    if start.card.tags and not prefix and untagged:
        raise UserError(
            f"train.init_from needs a tag before each source, such as {start.card.tags[0]}. "
            f"Give {untagged[0]} a `tag`, or set data.prefix"
        )


def check_languages_are_known(corpora: Iterable[Corpus], model: ModelFolder) -> None:
    """Refuse a corpus in a language that the model has no code for, if it has language codes at all."""
    if not model.languages:
        return
    for lang in sorted({lang for corpus in corpora for lang in corpus.languages if lang}):
        code_for(lang, model.languages, "language")


def check_freeze(config: Config, start: ModelFolder) -> None:
    """Refuse settings for freezing or LoRA that name no parameter, or that leave nothing to train.

    They are checked against the model that is trained, which may lack a stack of the one it starts from, or have more.
    """
    train = config.train
    if not (train.freeze or train.lora):
        return
    labels = (len(start.card.labels) or 1) if config.task.cls.has_labels else 0  # the data has not shown them yet
    model = describe(config.resolved_model(labels), start.card.vocab_size)
    shapes = model.shapes
    _check_parts("train.freeze", train.freeze, shapes)
    frozen = {name for name, placement in model.placements.items() if is_frozen(train, name, placement)}
    if train.lora:
        _check_parts("train.lora.also", train.lora.also, shapes)
        adapted = [projection_of(name) for name in shapes if is_factor(name)]
        for target in train.lora.targets:
            if not any(is_target(projection, (target,)) for projection in adapted):
                raise UserError(
                    f"train.lora.targets: no projection is named {target}. Name query, key, value, out, gate, up or "
                    "down, or a part such as decoder or *.cross_attention"
                )
    if frozen == shapes.keys():
        raise UserError("train.freeze leaves nothing to train")
    _check_parts("train.always_learn", train.always_learn or (), shapes)


def check_groups(config: Config) -> None:
    """Refuse an entry of `optimizer.groups` with a part that names no parameter.

    Only the parameters' names matter here, so any vocabulary and count of labels will do.
    """
    for number, group in enumerate(config.optimizer.groups):
        model = config.resolved_model(1 if config.task.cls.has_labels else 0)
        _check_parts(f"optimizer.groups.{number}", group.parts, describe(model, config.data.vocab_size).shapes)


def _check_parts(key: str, parts: Iterable[str], names: Collection[str]) -> None:
    """Refuse any of the `parts` that matches none of the parameters' `names`. `key` is for the message."""
    for part in parts:
        if not any(is_among(name, [part]) for name in names):
            known = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
            raise UserError(
                f"{key}: no parameter is named {part}. This run's model has {known}, "
                "and names within them such as encoder.0 or *.feed_forward"
            )


def check_further_arrays(config: Config, names: Collection[str]) -> None:
    """Refuse the settings that would part label weights from their labels, or groups from their lengths."""
    has_weights = LABEL_WEIGHTS in names
    if has_weights or GROUP_SIZES in names:
        for key in ("subword_dropout", "both_directions"):
            if getattr(config.data, key):
                raise UserError(
                    f"data.{key} changes the examples' lengths, so it cannot go with label weights or groups"
                )
    if has_weights and not config.train.loss.cls.takes_label_weights:
        raise UserError(f"train.loss={config.train.loss} does not take the label weights of task={config.task}")
