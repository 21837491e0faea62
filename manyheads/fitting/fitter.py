"""Which configs get fitted defaults, and what those are: chosen for a new run, or kept by one that has begun."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from numpy import format_float_positional

from manyheads.config.data import DataConfig
from manyheads.config.loading import ConfigSources, is_users, merged, section_keys
from manyheads.config.reading import validate
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.manifest import MANIFEST_FILE, Manifest
from manyheads.data.tokenizers.expected import expected_vocab_size
from manyheads.errors import UserError
from manyheads.fitting.corpus_size import CorpusSize, corpus_size
from manyheads.fitting.machine import Machine, machine_at_hand
from manyheads.fitting.rules import Fit, Given, to_two_digits
from manyheads.wording import plural
from manyheads.workers import ONE_WORKER, Workers

log = logging.getLogger(__name__)

Values = dict[str, Any]

_ANY_CORPUS = CorpusSize.of_pairs(1e6)
_ANY_MACHINE = Machine("", 1e12, 0, 0)
_MOST_STRETCH = 4  # of a run's minutes. With that much more time, the rules choose a wider model
_LAYOUT = {"parallel": {"auto": True}}  # the model's size is not known in advance, so neither is a layout that fits
_SHOWN = (
    "model.encoder_layers model.decoder_layers model.d_model model.d_ff model.heads model.dropout model.tie_embeddings "
    "data.vocab_size data.short_first train.batch_tokens train.label_smoothing optimizer.lr optimizer.warmup_steps"
)


def starts_from_nothing(reading: ConfigSources) -> bool:
    """Return whether a config has neither a recipe nor a trained model to start from. Only such a one is fitted."""
    has_recipe = not all(map(is_users, reading.keys_by_file))
    return not (has_recipe or _has_train_key(reading.values, "init_from"))


def gives_minutes(values: Values) -> bool:
    """Return whether these values, which are not checked yet, have a `train.minutes`."""
    return _has_train_key(values, "minutes")


def _has_train_key(values: Values, key: str) -> bool:
    return f"train.{key}" in section_keys(values) and bool(values["train"][key])


def with_defaults_of(begun: Config, values: Values, name: object) -> Values:
    """Return the values over the fitted defaults that a run has, whatever its machine and the rules are now.

    Far more minutes than its model was fitted to are refused, as when a short trial has left its folder behind.
    """
    fit = _any_fit(values, name)
    if not fit.given.model.d_model:
        _check_suits(begun, fit.given.train.minutes)
    keys = {section: set(settings) for section, settings in fit.values().items()}
    return _over(begun.model_dump(mode="json", include=keys), values)


def _check_suits(begun: Config, minutes: float | None) -> None:
    """Refuse far more minutes than a run was fitted to, unless it has them already."""
    train = begun.train
    if not (minutes and train.minutes and train.fitted_minutes):
        return
    if minutes > max(_MOST_STRETCH * train.fitted_minutes, train.minutes):
        raise UserError(
            f"{begun.run_dir} holds a model that was fitted to train.minutes={train.fitted_minutes:g}. For one that "
            f"suits {minutes:g}, set another run_dir. To train this one for that long, give "
            f"train.steps={round(minutes * (train.steps_a_minute or train.steps / train.minutes))}"
        )


def _any_fit(values: Values, name: object) -> Fit:
    """Return the fit of these values to some corpus and machine. It shows which keys have fitted defaults."""
    return Fit.best(validate(Given, values, name), _ANY_CORPUS, _ANY_MACHINE)


def _over(defaults: Values, values: Values) -> Values:
    return merged(defaults | _LAYOUT, values)


def _alone(work: Callable[[Workers], Values]) -> Values:
    return work(ONE_WORKER)


@dataclass
class Fitter:
    """The chooser of new runs' defaults. Runs that it fits for one data folder get one vocabulary."""

    machine_for: Callable[[Config, int | None], Machine] = machine_at_hand  # it is given the job's ranks
    in_job: Callable[[Callable[[Workers], Values]], Values] = _alone  # calls its argument with the job
    pairs: float | None = None  # the size of a corpus that is not there yet
    is_quiet: bool = False
    _vocabularies: dict[Path, int] = field(default_factory=dict)  # by data folder
    _sizes: dict[str, CorpusSize] = field(default_factory=dict)  # by the corpora's entries

    @classmethod
    def for_job(cls, job: Workers) -> Self:
        """Return the fitter for the job that this process belongs to."""
        return cls(in_job=lambda work: work(job))

    @classmethod
    def nominal(cls) -> Self:
        """Return a fitter that looks at nothing, for a config of which only the data and the run's folder matter."""
        return cls(lambda *_: _ANY_MACHINE, pairs=_ANY_CORPUS.examples, is_quiet=True)

    def with_defaults(self, values: Values, name: object) -> Values:
        """Return a config's values over the defaults that suit its corpus and its time. Errors cite `name`."""
        return _over(self.in_job(partial(self._chosen_once, values, name)), values)

    def _chosen_once(self, values: Values, name: object, job: Workers) -> Values:
        """Have one process choose for all, since the nodes of a job may differ."""
        return job.once(partial(self._defaults, values, name, job.ranks))

    def _defaults(self, values: Values, name: object, ranks: int | None) -> Values:
        """Return the fitted defaults, and log them. Data that is already prepared keeps its vocabulary."""
        config = validate(Config, _over(_any_fit(values, name).values(), values), name)
        folder = config.data_dir
        prepared = Manifest.of(folder).made_from if (folder / MANIFEST_FILE).exists() else {}
        given = validate(Given, values, name)
        if config.data.tokenizer:
            given = given.with_pieces(expected_vocab_size(config))
        elif not given.data.vocab_size:
            given = given.with_pieces(prepared.get("data.vocab_size") or self._vocabularies.get(folder))
        fit = Fit.best(given, self._size(config), self.machine_for(config, ranks))
        self._vocabularies[folder] = fit.pieces
        defaults = fit.values()
        if "data.vocab_size" in prepared:
            for key in ("vocab_type", "vocab_sample"):
                defaults["data"][key] = prepared.get(f"data.{key}", DataConfig.model_fields[key].default)
        if not self.is_quiet:
            _announce(fit, defaults, section_keys(values))
        return defaults

    def _size(self, config: Config) -> CorpusSize:
        """Return the corpus's size: by its text if that is there, so that preparing the data changes no choice."""
        if self.pairs:
            return CorpusSize.of_pairs(self.pairs)
        data = config.resolved_data
        has_text = data.train and not any(corpus.missing_files() for corpus in training_corpora(data))
        if not has_text and (config.data_dir / MANIFEST_FILE).exists():
            return CorpusSize.of_prepared(Manifest.of(config.data_dir))
        entries = data.model_dump_json(include={"train"})
        if entries not in self._sizes:
            self._sizes[entries] = corpus_size(data)
        if not self._sizes[entries].examples:
            raise UserError("train.minutes fits the model to the corpus, and data.train has no text")
        return self._sizes[entries]


def _announce(fit: Fit, defaults: Values, users_keys: set[str]) -> None:
    """Log the chief choices, as the overrides that would give them."""
    choices = []
    for key in _SHOWN.split():
        section, name = key.split(".")
        if key not in users_keys:
            choices.append(f"{key}={str(defaults[section][name]).lower()}")
    passes = format_float_positional(to_two_digits(fit.passes), trim="-")
    rows = plural(round(to_two_digits(fit.corpus.examples)), "pair" if fit.given.task.cls.target_is_text else "row")
    time = f"train.minutes={fit.given.train.minutes:g} on {fit.machine.name}"
    if fit.ends_early:
        length = f"more than {rows} need, so the run will end after about {passes} passes"
    else:
        length = f"about {passes} passes over some {rows}"
    log.info("%s is %s. Fitted to that:\n  %s", time, length, " ".join(choices))
