"""A config's corpus entry as sentence pairs."""

from collections.abc import Iterator
from pathlib import Path

from manyheads.config.schema import Corpus, Download, Synthetic
from manyheads.data.download import fetch
from manyheads.data.synthetic import synthetic_corpus
from manyheads.data.text import read_parallel
from manyheads.errors import UserError
from manyheads.files import sha256_of_file, sha256_of_json

Pair = tuple[str, str]


def local_files(corpus: Corpus) -> list[Path]:
    """The corpus's files on this machine, downloaded if need be."""
    if isinstance(corpus, Synthetic):
        return []
    return [fetch(file) if isinstance(file, Download) else file for file in (corpus.source, corpus.target)]


def missing_files(corpus: Corpus) -> list[Path]:
    files = [] if isinstance(corpus, Synthetic) else [corpus.source, corpus.target]
    return [file for file in files if isinstance(file, Path) and not file.is_file()]


def read_pairs(corpus: Corpus) -> Iterator[Pair]:
    if isinstance(corpus, Synthetic):
        return iter(synthetic_corpus()[corpus.synthetic])
    return ((source, target) for source, target in read_parallel(*local_files(corpus)))


def read_held_out(corpus: Corpus, key: str) -> list[Pair]:
    """A validation or test set: small enough to hold, and never filtered."""
    pairs = list(read_pairs(corpus))
    if not any(target.strip() for _, target in pairs):
        raise UserError(f"{key} has no sentences")
    return pairs


def fingerprint(corpus: Corpus) -> str:
    """Changes with the content of the corpus's files, and not with their place."""
    if isinstance(corpus, Synthetic):
        return sha256_of_json(synthetic_corpus()[corpus.synthetic])
    files = (corpus.source, corpus.target)
    return sha256_of_json([file.sha256 if isinstance(file, Download) else sha256_of_file(file) for file in files])
