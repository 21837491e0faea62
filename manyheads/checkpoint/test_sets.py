"""A run's test sets. Its folder keeps a copy of each, so that it can be scored where their files are not."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from manyheads.config.corpora import Download, Synthetic
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import Corpus, evaluation_corpora, validation_corpora
from manyheads.data.manifest import MANIFEST_FILE, VALID_FILE, HeldOut, Manifest
from manyheads.derived import DerivedFile, MadeFrom
from manyheads.errors import UserError
from manyheads.files import sha256_of_json

log = logging.getLogger(__name__)


def read_test_sets(config: Config, labels: Sequence[str] | None = None) -> dict[str, HeldOut]:
    """Return the test sets by name, each from its files, or from the run's copy if a file is gone.

    The labels are by default the prepared data's.
    """
    if labels is None and (config.data_dir / MANIFEST_FILE).exists():
        labels = Manifest.of(config.data_dir).labels
    sets = {}
    for name, corpus in evaluation_corpora(config.resolved_data).items():
        copy = _copy_of(name, corpus, config.run_dir)
        missing = corpus.missing_files()
        if missing and copy.is_ours and copy.checked() == _made_from(corpus):
            log.info("%s: there is no file %s, so the run's copy stands for it", corpus.key, missing[0])
            sets[name] = HeldOut.model_validate_json(copy.path.read_bytes())
        else:
            sets[name] = corpus.held_out(labels)
    return sets


def sets_to_score(config: Config, labels: list[str]) -> dict[str, HeldOut]:
    """Return the test sets, or else the validation sets. Refuse a config that has neither."""
    data = config.resolved_data
    test_sets = read_test_sets(config, labels)
    if not test_sets and data.valid and (config.data_dir / VALID_FILE).exists():
        test_sets = _named(HeldOut.read(config.data_dir / VALID_FILE))
    if not test_sets and data.validation_sets:
        test_sets = _named(HeldOut.joined([corpus.held_out(labels) for corpus in validation_corpora(data)]))
    if not test_sets:
        raise UserError("there is nothing to evaluate on: add a corpus, such as data.test.NAME.path=FILE")
    return test_sets


def _named(valid: HeldOut) -> dict[str, HeldOut]:
    """Return the validation sets under the names that they have as test sets: `valid`, or `valid-NAME`."""
    return {f"valid-{name}" if name else "valid": held_out for name, held_out in valid.by_name().items()}


def keep_test_sets(config: Config) -> None:
    """Copy the test sets that are local files into the run's folder. A fault in one is for `evaluate` to name."""
    for name, corpus in evaluation_corpora(config.resolved_data).items():
        is_anywhere = isinstance(corpus.entry, Synthetic) or all(isinstance(f, Download) for f in corpus.entry.files)
        copy = _copy_of(name, corpus, config.run_dir)
        if not is_anywhere and (copy.is_ours or not copy.path.exists()):
            with suppress(UserError):
                copy.write_text(corpus.held_out().model_dump_json(), _made_from(corpus))


def _copy_of(name: str, corpus: Corpus, run_dir: Path) -> DerivedFile:
    """Return the file for the run's copy of a test set, whether or not it exists."""
    return DerivedFile(run_dir / "test-sets" / f"{name}-{_made_from(corpus)['entry'][:8]}.json")


def _made_from(corpus: Corpus) -> MadeFrom:
    """Return the record that ties a copy to its corpus's entry in the config.

    The files count by their paths, since their content is gone when this matters.
    """
    return {
        "entry": sha256_of_json(
            [corpus.entry.model_dump(mode="json", exclude_defaults=True), corpus.prefix, corpus.languages]
        )
    }
