"""What a run's data needs of other models before it is prepared: translations, preferences and scores."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from manyheads.checkpoint.completion import is_trained
from manyheads.checkpoint.model_folder import DecodingRequest, ModelFolder, fingerprint_at
from manyheads.checkpoint.retention import is_finished, saved_progress
from manyheads.checkpoint.run_config import load_run_config
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.corpora import Translated
from manyheads.config.decode import SAMPLING_KEYS, DecodeConfig
from manyheads.config.prompts import names_in
from manyheads.config.resolved import DataSpec
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import PAIRS, REFERENCE, TRANSLATIONS, Corpus, training_corpora
from manyheads.data.corpora.languages import language_code
from manyheads.data.manifest import MANIFEST_FILE, Manifest
from manyheads.data.prepare.data_folder import PreparedOtherwise
from manyheads.derived import DerivedFile
from manyheads.errors import UserError
from manyheads.files import sha256_of_file
from manyheads.fitting.fitter import Fitter

if TYPE_CHECKING:
    from manyheads.ranks.job import LocalJob

log = logging.getLogger(__name__)


class ModelWork(NamedTuple):
    """One thing that another model must make of a corpus."""

    corpus: Corpus
    kind: str  # a key of the corpus's `models`

    @property
    def by(self) -> Path:
        """The config or the model that does the work."""
        return self.corpus.models[self.kind]

    @property
    def output(self) -> DerivedFile:
        return self.corpus.file_of(self.kind)

    @property
    def languages(self) -> tuple[str | None, ...]:
        """The languages that the model reads and writes."""
        is_backwards = isinstance(self.corpus.entry, Translated) and not self.corpus.entry.source
        return self.corpus.languages_as_read[::-1] if is_backwards else self.corpus.languages_as_read

    @property
    def config(self) -> Config | None:
        """The config that trains the model, or None if `by` names a model."""
        return self.config_by(Fitter.nominal())

    def config_by(self, fitter: Fitter) -> Config | None:
        """Return that config, with this fitter's defaults if it needs some. A `by` that does not exist is refused."""
        if not self.by.exists():
            raise UserError(f"{self.corpus.key} needs {self.by}, which is neither a config nor a model folder")
        return load_run_config(self.by, fitter=fitter) if self.by.is_file() else None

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
        if made_from is None or _fingerprint(self.by) not in (made_from["model"], None):
            return False
        pairs = self._pairs()
        return not pairs or (pairs.is_done() and made_from["text"] == self.text())

    def _pairs(self) -> "ModelWork | None":
        """Return the work that makes the texts for this one, if they are not the user's."""
        return ModelWork(self.corpus, PAIRS) if self.kind == REFERENCE and PAIRS in self.corpus.models else None

    def text(self) -> str:
        """Return what identifies the text that the work is done on, once that is there."""
        pairs = self._pairs()
        return sha256_of_file(pairs.output.path) if pairs else self.output.path.stem

    def request(self, model: ModelFolder) -> DecodingRequest:
        """Return how the model is to decode for this work. Refuse a model that cannot do it."""
        if self.kind == REFERENCE:
            return DecodingRequest(DecodeConfig(), None, self.corpus.languages)
        if not model.card.task.cls.target_is_text:
            raise UserError(
                f"{self.corpus.key} needs a model that writes a text for a text, and {self.by} is for "
                f"{model.card.task}. Import a language model with --task {self.corpus.data.task}"
            )
        return model.decoding(self.settings(model))

    def settings(self, model: ModelFolder) -> dict:
        """Return the languages and the `decode` keys for this work, as `ModelFolder.decoding` takes them.

        A model that names no languages is taken to have the right ones.
        """
        card = model.card
        names_languages = model.languages or card.tags or card.target_lang or len(names_in(card.prompt or "")) > 1
        languages = dict(zip(("source_lang", "target_lang"), self.languages, strict=True)) if names_languages else {}
        sampling = dict.fromkeys(SAMPLING_KEYS) | {"temperature": 1.0} if self.kind == PAIRS else {}
        return languages | sampling | getattr(self.corpus.entry, "decode", {})


def _fingerprint(by: Path) -> str | None:
    """Return the fingerprint of a model, or of a config's model. It is None if that is gone or not yet trained."""
    if not by.is_file():
        return fingerprint_at(by)
    config = load_run_config(by, fitter=Fitter.nominal())
    return fingerprint_at(config.run_dir) if is_finished(config) else None


def _all_work(data: DataSpec) -> Iterator[ModelWork]:
    """Yield the work that each training corpus needs of a model, whether or not it is done."""
    for corpus in training_corpora(data):
        yield from (ModelWork(corpus, kind) for kind in corpus.models)


def pending(config: Config) -> list[ModelWork]:
    """Return the work that is not yet done, for the data that is still to be prepared."""
    coming = {phase.data_dir: phase for phase in (config, *config.after(RunFolder(config.run_dir).last_step()))}
    unprepared = (phase for folder, phase in coming.items() if not (folder / MANIFEST_FILE).exists())
    by_output = {work.output: work for phase in unprepared for work in _all_work(phase.resolved_data)}
    return [work for work in by_output.values() if not work.is_done()]


def check_models_are_the_same(config: Config, manifest: Manifest) -> None:
    """Refuse data for a new run if a model that had a part in it has changed since."""
    recorded = manifest.made_from.get("models", {})
    for work in _all_work(config.resolved_data):
        key = work.corpus.key_of(work.kind)
        if key in recorded and _fingerprint(work.by) not in (recorded[key], None):
            raise PreparedOtherwise(f"{config.data_dir} was prepared with another model than {work.by} is now")


def configs_needed(config: Config, fitter: Fitter, later: tuple[Path, ...] = ()) -> list[Config]:
    """Return the configs whose models this run's data needs, each after those that it needs itself.

    It also checks what can be checked of those models. `later` has the folders of the runs that wait for this one.
    """
    if config.run_dir in later:
        raise UserError(f"the data of {config.run_dir} needs that run's own model. Give each config its own run_dir")
    needed: dict[Path, Config] = {}
    for work in pending(config):
        other = work.config_by(fitter)
        if not other:
            work.request(work.model())  # for its checks
            continue
        directions = {_language_codes(other.data.languages_of(entry)) for entry in other.data.train}
        if _language_codes(work.languages) not in directions:
            source, target = work.languages
            raise UserError(f"{work.corpus.key} needs a model from {source} to {target}, and {work.by} trains none")
        for earlier in (*configs_needed(other, fitter, (*later, config.run_dir)), other):
            needed[earlier.run_dir] = earlier
    return list(needed.values())


def _language_codes(languages: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(language_code(lang or "") for lang in languages)


def do_pending(config: Config, job: "LocalJob") -> None:
    """Have other models do their work on the corpora that still need it.

    They run on ranks of their own, since training may fork this process afterwards.
    """
    for work in job.once(partial(pending, config)):
        from manyheads.inference.layout import InferenceLayout
        from manyheads.inference.streaming import Streaming
        from manyheads.ranks.layout import decoding_layout

        model = job.once(work.model)
        is_reference = work.kind == REFERENCE
        if is_reference:
            job.once(partial(_check_is_the_start, model, config))
        models_config = config if is_reference else job.once(partial(getattr, work, "config"))
        splits = decoding_layout(models_config, job.ranks) if models_config and job.ranks else (1, 1)
        precision = config.train.precision if is_reference else "auto"
        layout = InferenceLayout(*splits[:2], precision=precision, is_apart=True).for_size(
            work.corpus.size(), [model], job
        )
        job.once(work.output.make_way)
        text = job.once(work.text)
        streaming = Streaming([model], *work.request(model), layout, work.output.path)
        if is_reference:
            log.info("Computing the log-probabilities of %s with %s", work.corpus.key, model.path)
            replace(streaming, data=work.corpus.data).score_preferences(work.corpus, text, job)
        elif work.kind == PAIRS:
            log.info("Sampling for %s with %s", work.corpus.key, model.path)
            streaming.sample_preferences(work.corpus, job)
        elif work.kind == TRANSLATIONS:
            log.info("Translating %s with %s", work.corpus.key, model.path)
            streaming.translate_corpus(work.corpus, job)
        else:
            log.info("Scoring %s with %s", work.corpus.key, model.path)
            streaming.score_corpus(work.corpus, job)
        job.once(partial(work.output.record, {"model": model.fingerprint, "text": text}))


def _check_is_the_start(model: ModelFolder, config: Config) -> None:
    """Refuse a reference model that is not, weight for weight, the one that the run starts or has started from."""
    if any(progress.start != model.fingerprint for progress in saved_progress(RunFolder(config.run_dir)).values()):
        raise UserError(f"new corpora need the model that the run began from, and {model.path} has changed since")
    start = model.card.model
    if (start.encoder_layers, start.experts) != (config.model.encoder_layers, config.model.experts):
        raise UserError(
            f"train.loss={config.train.loss} compares with train.init_from, so it adds no encoder or experts"
        )
