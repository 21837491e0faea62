"""What a run's data needs of other models before it is prepared: translations to train on, and scores to filter by."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from manyheads.checkpoint.completion import is_trained
from manyheads.checkpoint.model_folder import ModelFolder, fingerprint_at
from manyheads.checkpoint.retention import is_finished
from manyheads.checkpoint.run_config import load_run_config
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.corpora import Translated
from manyheads.config.resolved import DataSpec
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import Corpus, training_corpora
from manyheads.data.corpora.languages import language_code
from manyheads.data.manifest import MANIFEST_FILE, Manifest
from manyheads.data.prepare.data_folder import PreparedOtherwise
from manyheads.derived import DerivedFile
from manyheads.errors import UserError

if TYPE_CHECKING:
    from manyheads.ranks.job import LocalJob

log = logging.getLogger(__name__)


class ModelWork(NamedTuple):
    """One corpus that another model must translate or score, and the file for the result."""

    corpus: Corpus
    by: Path  # a config, or a model
    languages: tuple[str | None, ...]
    output: DerivedFile

    @property
    def config(self) -> Config | None:
        """The config that trains the model, or None if `by` names a model. A `by` that does not exist is refused."""
        if not self.by.exists():
            raise UserError(f"{self.corpus.key} needs {self.by}, which is neither a config nor a model folder")
        return load_run_config(self.by) if self.by.is_file() else None

    def model(self) -> ModelFolder:
        """Open the model that does the work. Refuse one whose config has not been trained to its end."""
        config = self.config
        if config and not is_trained(config):
            raise UserError(
                f"{self.corpus.key} needs the model of {self.by}: use `run` or `submit`, which train it first"
            )
        return ModelFolder.find(config.run_dir if config else self.by)

    def is_done(self) -> bool:
        """Return whether its file is whole and by this model. Once the model is gone, a whole file serves as it is."""
        made_from = self.output.made_from()
        return made_from is not None and _fingerprint(self.by) in (made_from["model"], None)

    def settings(self, model: ModelFolder) -> dict:
        """Return the languages and the `decode` keys for this work, as `ModelFolder.decoding` takes them.

        A model that names no languages is taken to have the right ones.
        """
        names_languages = model.languages or model.card.tags or model.card.target_lang
        languages = dict(zip(("source_lang", "target_lang"), self.languages, strict=True)) if names_languages else {}
        return languages | getattr(self.corpus.entry, "decode", {})


def _fingerprint(by: Path) -> str | None:
    """Return the fingerprint of a model, or of a config's model. It is None if that is gone or not yet trained."""
    if not by.is_file():
        return fingerprint_at(by)
    config = load_run_config(by)
    return fingerprint_at(config.run_dir) if is_finished(config) else None


def _all_work(data: DataSpec) -> Iterator[ModelWork]:
    """Yield the work that each training corpus needs of a model, whether or not it is done."""
    for corpus in training_corpora(data):
        entry = corpus.entry
        if isinstance(entry, Translated):
            languages = corpus.languages_as_read if entry.source else corpus.languages_as_read[::-1]
            yield ModelWork(corpus, entry.translated_by, languages, corpus.translations_file)
        elif score := corpus.data.clean.score:
            yield ModelWork(corpus, score.by, corpus.languages_as_read, corpus.scores_file)


def pending(config: Config) -> list[ModelWork]:
    """Return the work that is not yet done, for the data that is still to be prepared."""
    coming = {phase.data_dir: phase for phase in (config, *config.after(RunFolder(config.run_dir).last_step()))}
    unprepared = (phase for folder, phase in coming.items() if not (folder / MANIFEST_FILE).exists())
    by_output = {work.output: work for phase in unprepared for work in _all_work(phase.resolved_data)}
    return [work for work in by_output.values() if not work.is_done()]


def check_models_are_the_same(config: Config, manifest: Manifest) -> None:
    """Refuse data for a new run if a model that had a part in it has changed since."""
    recorded = manifest.made_from.get("models", {})
    for corpus in training_corpora(config.resolved_data):
        if corpus.model and corpus.key in recorded and _fingerprint(corpus.model) not in (recorded[corpus.key], None):
            raise PreparedOtherwise(f"{config.data_dir} was prepared with another model than {corpus.model} is now")


def configs_needed(config: Config, later: tuple[Path, ...] = ()) -> list[Config]:
    """Return the configs whose models this run's data needs, each after those that it needs itself.

    It also checks what can be checked of those models. `later` has the folders of the runs that wait for this one.
    """
    if config.run_dir in later:
        raise UserError(f"the data of {config.run_dir} needs that run's own model. Give each config its own run_dir")
    needed: dict[Path, Config] = {}
    for work in pending(config):
        other = work.config
        if not other:
            model = work.model()
            model.decoding(work.settings(model))  # for its checks
            continue
        directions = {_language_codes(other.data.languages_of(entry)) for entry in other.data.train}
        if _language_codes(work.languages) not in directions:
            source, target = work.languages
            raise UserError(f"{work.corpus.key} needs a model from {source} to {target}, and {work.by} trains none")
        for earlier in (*configs_needed(other, (*later, config.run_dir)), other):
            needed[earlier.run_dir] = earlier
    return list(needed.values())


def _language_codes(languages: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(language_code(lang or "") for lang in languages)


def do_pending(config: Config, job: "LocalJob") -> None:
    """Have other models translate or score the corpora that still need it.

    They run on ranks of their own, since training may fork this process afterwards.
    """
    for work in job.once(partial(pending, config)):
        from manyheads.inference.layout import InferenceLayout
        from manyheads.inference.streaming import Streaming
        from manyheads.ranks.layout import decoding_layout

        model = job.once(work.model)
        models_config = job.once(partial(getattr, work, "config"))
        splits = decoding_layout(models_config, job.ranks) if models_config and job.ranks else (1, 1)
        layout = InferenceLayout(*splits[:2], is_apart=True).for_size(work.corpus.size(), [model], job)
        job.once(work.output.make_way)
        streaming = Streaming([model], *model.decoding(work.settings(model)), layout, work.output.path)
        if isinstance(work.corpus.entry, Translated):
            log.info("Translating %s with %s", work.corpus.key, model.path)
            streaming.translate_corpus(work.corpus, job)
        else:
            log.info("Scoring %s with %s", work.corpus.key, model.path)
            streaming.score_corpus(work.corpus, job)
        job.once(partial(work.output.record, {"model": model.fingerprint, "text": work.output.path.stem}))
