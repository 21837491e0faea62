"""What a run's data needs of other models before it is prepared: translations to train on, and scores to filter by."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.run_config import load_run_config
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.corpora import Translated
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import Corpus, training_corpora
from manyheads.data.corpora.languages import language_code
from manyheads.data.manifest import MANIFEST_FILE
from manyheads.errors import UserError

if TYPE_CHECKING:
    from manyheads.launcher.job import LocalJob

log = logging.getLogger(__name__)


class Work(NamedTuple):
    corpus: Corpus
    by: Path  # a config, or a model
    languages: tuple[str | None, ...]
    output: Path

    @property
    def config(self) -> Config | None:
        if not self.by.exists():
            raise UserError(f"{self.corpus.key} needs {self.by}, which is neither a config nor a model folder")
        return load_run_config(self.by) if self.by.is_file() else None

    def model(self) -> ModelFolder:
        from manyheads.launcher.stages import is_trained

        if (config := self.config) and not is_trained(config):
            raise UserError(
                f"{self.corpus.key} needs the model of {self.by}: use `run` or `submit`, which train it first"
            )
        return ModelFolder.find(config.run_dir if config else self.by)

    def settings(self, model: ModelFolder) -> dict:
        """A model that names no languages is taken to have the right ones."""
        knows = model.languages or model.card.tags or model.card.target_lang
        languages = dict(zip(("source_lang", "target_lang"), self.languages, strict=True)) if knows else {}
        return languages | getattr(self.corpus.entry, "decode", {})


def pending(config: Config) -> list[Work]:
    """For the data that is still to be prepared."""

    def all_work(corpus: Corpus) -> Iterator[Work]:
        if isinstance(entry := corpus.entry, Translated):
            languages = corpus.languages_as_read[:: 1 if entry.source else -1]
            yield Work(corpus, entry.translated_by, languages, corpus.translations_file)
        elif score := corpus.data.clean.score:
            yield Work(corpus, score.by, corpus.languages_as_read, corpus.scores_file)

    coming = [config, *config.after(RunFolder(config.run_dir).last_step())]
    corpora = (
        corpus
        for each in coming
        if not (each.data_dir / MANIFEST_FILE).exists()
        for corpus in training_corpora(each.data)
    )
    return list(
        {work.output: work for corpus in corpora for work in all_work(corpus) if not work.output.exists()}.values()
    )


def configs_needed(config: Config, later: tuple[Path, ...] = ()) -> list[Config]:
    """Those whose models this run needs, each after those that it needs itself. It also checks what can be checked."""
    if config.run_dir in later:
        raise UserError(f"the data of {config.run_dir} needs that run's own model. Give each config its own run_dir")
    needed: dict[Path, Config] = {}
    for work in pending(config):
        if not (other := work.config):
            (model := work.model()).decoding(work.settings(model))
            continue
        pairs = {
            tuple(language_code(lang or "") for lang in other.data.languages_of(entry)) for entry in other.data.train
        }
        if tuple(language_code(lang or "") for lang in work.languages) not in pairs:
            raise UserError(
                "{} needs a model from {} to {}, and {} trains none".format(work.corpus.key, *work.languages, work.by)
            )
        needed |= {each.run_dir: each for each in (*configs_needed(other, (*later, config.run_dir)), other)}
    return list(needed.values())


def do_pending(config: Config, job: "LocalJob") -> None:
    """On ranks of its own, since training may fork this process afterwards."""
    for work in job.once(partial(pending, config)):
        from manyheads.launcher.layout import decoding_layout
        from manyheads.launcher.spread import Spread
        from manyheads.launcher.streaming import Streaming

        model, its_config = job.once(work.model), job.once(partial(getattr, work, "config"))
        layout = decoding_layout(its_config, job.ranks) if its_config and job.ranks else (1, 1)
        precision = "fp32" if config.train.precision == "fp32" else "auto"
        spread = Spread(*layout[:2], precision=precision, is_apart=True).for_size(work.corpus.size(), [model], job)
        job.once(partial(work.output.parent.mkdir, parents=True, exist_ok=True))
        streaming = Streaming([model], *model.decoding(work.settings(model)), spread, work.output)
        is_translation = isinstance(work.corpus.entry, Translated)
        log.info("%s %s with %s", "Translating" if is_translation else "Scoring", work.corpus.key, model.path)
        (streaming.translate_corpus if is_translation else streaming.score_corpus)(work.corpus, job)
        job.wait_for_all()
