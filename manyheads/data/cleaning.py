"""What is left out of the training data, and why. Validation and test sets never come through here."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import numpy as np

from manyheads.config.schema import DataConfig
from manyheads.data.corpus import Corpus
from manyheads.data.examples import Examples
from manyheads.data.report import Report
from manyheads.data.shuffle import Pair, ShuffledPairs
from manyheads.data.tokenizer import Tokenizer, with_prefix
from manyheads.errors import UserError

_SHORTEST_FOR_RATIO = 5  # tokens: "Hi." may well take four times as many in another language


def sentence_set(rows: Iterable[Sequence[str]]) -> set[str]:
    """Both sides together, since a corpus may run the other way."""
    return {text.casefold() for row in rows for text in row}


def _is_among(pair: Pair, sentences: set[str]) -> bool:
    return bool(sentences) and (pair.source.casefold() in sentences or pair.target.casefold() in sentences)


def clean_text(corpora: Sequence[Corpus], unseen: set[str], report: Report) -> Iterator[Pair]:
    """The pairs that pass the checks that need no tokenizer and no other pair."""
    for number, corpus in enumerate(corpora):
        # Within one language, as in correcting or simplifying, an unchanged sentence is a right answer.
        drop_copies = corpus.data.clean.copies and len(set(corpus.languages)) == 2
        for source, target, *_ in corpus.rows():
            pair = Pair(number, source, target)
            if not (source and target):
                report.drop("empty", pair)
            elif drop_copies and source.casefold() == target.casefold():
                report.drop("copy", pair)
            elif _is_among(pair, unseen):
                report.drop("overlap", pair)
            else:
                yield pair


def hold_out(pairs: ShuffledPairs, count: int) -> list[Pair]:
    """The first of the shuffled pairs, no two with one source."""
    chosen: dict[str, Pair] = {}
    for pair, _ in pairs:
        chosen.setdefault(pair.source.casefold(), pair)
        if len(chosen) > count:
            return list(chosen.values())[:count]
    raise UserError(f"data.valid={count} would leave nothing to train on: data.train has {len(chosen)} usable sources")


def for_training(pairs: ShuffledPairs, held: list[Pair], report: Report) -> Iterator[Pair]:
    """Without duplicates, and without the held-out pairs or any that share a sentence with them."""
    unseen, chosen = sentence_set(pair[1:] for pair in held), set(held)
    for pair, is_duplicate in pairs:
        if is_duplicate:
            report.drop("duplicate", pair)
        elif _is_among(pair, unseen):
            report.drop("held_out" if pair in chosen else "overlap", pair)
        else:
            yield pair


def encode_and_clean(
    pairs: list[Pair], prefix: str, tokenizer: Tokenizer, data: DataConfig, report: Report
) -> Examples:
    """Some pairs of one corpus as tokens, without those that their lengths rule out."""
    sources = tokenizer.encode([with_prefix(prefix, pair.source) for pair in pairs])
    examples = Examples.from_ids(sources, tokenizer.encode([pair.target for pair in pairs]))
    own = examples.lengths - [len(tokenizer.encode([prefix])[0]) + 1, 1]  # without the prefix and the end token
    shorter, longer = own.min(axis=1), own.max(axis=1)
    faults = {
        "empty": shorter <= 0,
        "too_long": examples.lengths.max(axis=1) > data.max_length,
        "ratio": longer > (data.clean.max_ratio or np.inf) * np.maximum(shorter, _SHORTEST_FOR_RATIO),
    }
    kept = np.ones(len(pairs), bool)
    for reason, has_fault in faults.items():
        for pair in compress(pairs, has_fault & kept):
            report.drop(reason, pair)
        kept &= ~has_fault
    examples = examples.take(kept.nonzero()[0])
    report.keep(pairs[0].corpus, examples.lengths)
    return examples
