"""The size of the training text before it is prepared, from its first rows and the sizes of its files."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from manyheads.config.corpora import Sampled, Translated
from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.corpus import Corpus, training_corpora
from manyheads.data.corpora.inputs import COMPRESSORS, positions_in_files
from manyheads.data.manifest import Manifest

NEWS_SENTENCE = 28  # tokens
_FEW_PIECES = 4000  # as a small corpus gets, whose size the rules are most sensitive to
_COMPRESSION = 3  # the factor by which a compressed file of news text is smaller
_MOST_BYTES_READ = 24 << 20  # over all the corpora, which takes a few seconds
_FEWEST_BYTES_READ = 4 << 20  # of each, so that what its reader has read ahead is a small share
_MANY_WORDS = 1_000_000  # enough for any vocabulary that the rules choose


class CorpusSize(NamedTuple):
    """How much text there is to train on, and how varied it is."""

    examples: float
    tokens: float  # on one side
    words: int = _MANY_WORDS  # distinct, in the text that was read
    symbols: int = 0  # its distinct characters, and the tags

    @classmethod
    def of_pairs(cls, pairs: float) -> Self:
        """Return the size of a corpus of news that is not there yet."""
        return cls(pairs, pairs * NEWS_SENTENCE)

    @classmethod
    def of_prepared(cls, manifest: Manifest) -> Self:
        """Return the size of prepared data."""
        return cls(manifest.examples, manifest.examples * manifest.mean_length)


def bytes_a_token(pieces: int) -> float:
    """Estimate the bytes of news text in a token: 3.5 with 4,000 pieces, and 4.5 with 32,000."""
    return 3.5 + math.log(pieces / 4000, 8)


def unpacked_bytes(paths: Iterable[Path]) -> int:
    """Estimate the bytes of text in these files, without opening them."""
    packed = (*COMPRESSORS, ".zip", ".tgz", ".parquet")
    return sum(path.stat().st_size * (_COMPRESSION if path.suffix.lower() in packed else 1) for path in set(paths))


def corpus_size(data: DataSpec) -> CorpusSize:
    """Return the size of the training corpora. A small one is counted, and a large one is estimated from its start."""
    corpora = training_corpora(data)
    words: set[str] = set()
    characters: set[str] = set()
    examples = 0.0
    tokens = 0.0
    for corpus in corpora:
        rows_left = _texts(corpus)
        with positions_in_files() as positions:
            texts = _first_texts(rows_left, max(_MOST_BYTES_READ // len(corpora), _FEWEST_BYTES_READ))
        sides = [side for text in texts for side in text]
        if not sides:
            continue
        joined = "\n".join(sides)
        words.update(re.findall(r"\w+", joined))
        characters.update(joined)
        bytes_a_row = len(joined.encode()) / len(texts)
        rows = _estimated_rows(corpus, texts, rows_left, sum(positions.values()))
        examples += rows
        tokens += rows * (bytes_a_row / len(texts[0]) / bytes_a_token(_FEW_PIECES) + 1)  # and the end token
    return CorpusSize(examples, tokens, len(words), len(characters) + len(data.tags))


def _first_texts(rows: Iterator[Sequence[str]], most_bytes: int) -> list[Sequence[str]]:
    """Take the texts of the first rows, up to about so many bytes."""
    texts = []
    for text in rows:
        texts.append(text)
        most_bytes -= sum(len(side.encode()) + 1 for side in text)
        if most_bytes < 0:
            break
    return texts


def _texts(corpus: Corpus) -> Iterator[Sequence[str]]:
    """Yield each row's sides that are text, as far as they are there before any model has worked on the corpus."""
    if isinstance(corpus.entry, Translated):
        return ((text,) for text in corpus.texts_to_translate())
    rows = corpus.given.rows() if isinstance(corpus.entry, Sampled) else corpus.rows()
    if corpus.task.target_is_text:
        return (row[:2] for row in rows)
    return ((row[0],) for row in rows)


def _estimated_rows(corpus: Corpus, texts: list[Sequence[str]], rows_left: Iterator[object], bytes_read: int) -> float:
    """Estimate a corpus's rows, given the texts of its first ones and the bytes on disk that were read for them.

    Those bytes allow for compression, markup and other columns. They are not known for Parquet, or in an archive.
    """
    if next(rows_left, None) is None:
        return len(texts)
    size = corpus.size()
    if bytes_read >= size:  # its files are in memory, so the rest is quick to count
        return len(texts) + 1 + sum(1 for _ in rows_left)
    first, last = getattr(corpus.entry, "rows", None) or (1, math.inf)
    if bytes_read:
        rows = (first - 1 + len(texts)) * size / bytes_read
    else:
        text_bytes = sum(len(side.encode()) + 1 for text in texts for side in text)
        rows = len(texts) * unpacked_bytes(file.path for files in corpus.inputs() for file in files) / text_bytes
    return max(min(rows, last) - first + 1, len(texts))
