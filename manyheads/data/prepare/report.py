"""The account of a `prepare`: what was kept, what was left out and why, and how long the sentences are."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np
from tabulate import tabulate

from manyheads.data.corpora.text import single_spaced
from manyheads.data.examples import Examples
from manyheads.data.prepare.shuffle import Pair

REPORT_FILE = "report.txt"
REASONS = {
    "empty": "with an empty side",
    "copy": "with the source as their target (data.clean.copies)",
    "overlap": "with a sentence of a validation or test set (data.clean.overlap)",
    "duplicate": "that came before (data.clean.duplicates)",
    "held_out": "held out for validation (data.valid)",
    "too_long": "over data.max_length",
    "ratio": "with one side much longer than the other (data.clean.max_ratio)",
}
_EXAMPLES, _EXAMPLE_CHARACTERS = 5, 150
_BINS, _BAR = 16, 30


class Report:
    def __init__(self) -> None:
        self.kept: Counter[int] = Counter()  # by corpus
        self._dropped: dict[str, Counter[int]] = {reason: Counter() for reason in REASONS}
        self._examples: dict[str, list[Pair]] = defaultdict(list)
        self._lengths: tuple[Counter[int], ...] = (Counter(), Counter())  # by side

    def drop(self, reason: str, pair: Pair) -> None:
        self._dropped[reason][pair.corpus] += 1
        if len(self._examples[reason]) < _EXAMPLES:
            self._examples[reason].append(pair)

    def without(self, faults: dict[str, np.ndarray], examples: Examples, pairs: list[Pair]) -> Examples:
        """Drop each example that has a fault, for the first reason that it has."""
        kept = np.ones(len(pairs), bool)
        for reason, has_fault in faults.items():
            for pair in compress(pairs, has_fault & kept):
                self.drop(reason, pair)
            kept &= ~has_fault
        return examples.take(kept.nonzero()[0])

    def keep(self, corpus: int, lengths: np.ndarray) -> None:
        self.kept[corpus] += len(lengths)
        for counts, side in zip(self._lengths, lengths.T, strict=True):
            counts.update(side.tolist())

    @property
    def dropped(self) -> dict[str, int]:
        return {reason: counts.total() for reason, counts in self._dropped.items()}

    @property
    def tokens(self) -> list[int]:
        """By side."""
        return [sum(length * count for length, count in side.items()) for side in self._lengths]

    @property
    def longest(self) -> int:
        return max(length for side in self._lengths for length in side)

    def summary(self) -> str:
        reasons = [f"{count:,} {REASONS[reason]}" for reason, count in self.dropped.items() if count]
        return f"left out {'; '.join(reasons) or 'none'}"

    def text(self, per_epoch: Sequence[int]) -> str:
        rows = []
        for corpus, quota in enumerate(per_epoch):
            counts = [*(self._dropped[reason][corpus] for reason in REASONS), self.kept[corpus]]
            rows.append([f"data.train.{corpus}", sum(counts), *counts, quota])
        table = tabulate(rows, ["corpus", "read", *REASONS, "kept", "an epoch"], intfmt=",")
        return "\n\n".join([table, *self._reasons(), self._histogram()]) + "\n"

    def _reasons(self) -> Iterator[str]:
        for reason, count in self.dropped.items():
            examples = "".join(
                f"\n  data.train.{corpus}"
                + "".join(f"\n    {single_spaced(text[:_EXAMPLE_CHARACTERS])}" for text in row)
                for corpus, *row in self._examples[reason]
            )
            if count:
                yield f"{reason}: {count:,} {REASONS[reason]}, such as{examples}"

    def _histogram(self) -> str:
        width = -(-self.longest // _BINS)
        starts = range(1, self.longest + 1, width)
        bins = [[sum(side[length] for length in range(n, n + width)) for side in self._lengths] for n in starts]
        tallest = max(map(max, bins))
        rows = [
            [f"{start}-{start + width - 1}", *(cell for n in counts for cell in (n, "#" * -(-n * _BAR // tallest)))]
            for start, counts in zip(starts, bins, strict=True)
        ]
        return tabulate(rows, ["tokens", "sources", "", "targets", ""], intfmt=",")
