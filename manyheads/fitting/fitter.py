"""Which configs get fitted defaults, and what those are: chosen for a new run, or kept by one that has begun."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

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
from manyheads.workers import ONE_WORKER, Workers

log = logging.getLogger(__name__)

Values = dict[str, Any]

_ANY_CORPUS = CorpusSize.of_pairs(1e6)
_ANY_MACHINE = Machine("", 1e12, 0, 0)
_LAYOUT = {"parallel": {"auto": True}}  # the model's size is not known in advance, so neither is a layout that fits
_SHOWN = (
    "model.encoder_layers model.decoder_layers model.d_model model.d_ff model.heads model.dropout model.tie_embeddings "
    "data.vocab_size data.short_first train.batch_tokens train.label_smoothing optimizer.lr optimizer.warmup_steps"
)


def is_to_be_fitted(reading: ConfigSources) -> bool:
    """Return whether a config gives `train.minutes`, and has neither a recipe nor a trained model to start from."""
    keys = section_keys(reading.values)
    if "train.minutes" not in keys or not reading.values["train"]["minutes"]:
        return False
    has_recipe = not all(map(is_users, reading.keys_by_file))
    return not (has_recipe or reading.values["train"].get("init_from"))


def provisional_config(values: Values, name: object) -> Config:
    """Check a config that is to be fitted, and return it with the defaults of any corpus and machine."""
    return validate(Config, _over(_any_fit(values, name).values(), values), name)


def with_defaults_of(begun: Config, values: Values, name: object) -> Values:
    """Return the values over the fitted defaults that a run has, whatever its machine and the rules are now."""
    keys = {section: set(settings) for section, settings in _any_fit(values, name).values().items()}
    return _over(begun.model_dump(mode="json", include=keys), values)


def _any_fit(values: Values, name: object) -> Fit:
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
        config = provisional_config(values, name)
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
    log.info(
        "train.minutes=%g on %s is about %s passes over some %s %ss. Fitted to that:\n  %s",
        fit.given.train.minutes,
        fit.machine.name,
        f"{to_two_digits(fit.passes):,g}",
        f"{to_two_digits(fit.corpus.examples):,.0f}",
        fit.given.task.cls.nouns.example,
        " ".join(choices),
    )
