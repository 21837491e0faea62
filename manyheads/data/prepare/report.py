"""The account of a `prepare`: what was kept, what was left out or harmed and why, and how long the sentences are."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import itemgetter

import numpy as np
from tabulate import tabulate

from manyheads.data.corpora.text import single_spaced
from manyheads.data.examples import Examples
from manyheads.data.prepare.shuffle import Pair
from manyheads.errors import UserError
from manyheads.wording import plural, printable, shortened

log = logging.getLogger(__name__)

REPORT_FILE = "report.txt"
REASONS = {
    "empty": "with an empty side",
    "copy": "with the source as their target (data.clean.copies)",
    "no_preference": "whose rejected text is empty, is the chosen one, or answers another conversation",
    "overlap": "with a sentence of a validation or test set (data.clean.overlap)",
    "numbers": "whose sides have different numbers (data.clean.numbers)",
    "script": "with a side in another script (data.clean.script)",
    "language": "with a side in another language (data.clean.language)",
    "score": "that the model finds unlikely (data.clean.score)",
    "duplicate": "that came before (data.clean.duplicates)",
    "held_out": "held out for validation (data.valid)",
    "too_long": "over data.max_length",
    "ratio": "with one side much longer than the other (data.clean.max_ratio)",
}
HARMS = {  # no reasons to leave a row out
    "unknown": "with text that the tokenizer does not know",
    "cut": "cut short at data.max_length",
}
_FILTERS = (
    "numbers",
    "script",
    "language",
    "score",
    "no_preference",
)  # of few runs, so they have a column only if they drop any
_LOSSES = REASONS.keys() - {"overlap", "duplicate", "held_out", "no_preference"}  # training should not have those
_EXAMPLES = 5
_EXAMPLE_CHARACTERS = 150
_BINS = 16
_BAR = 30

_Example = tuple[tuple[int, ...], Pair]  # with its place


class Report:
    """The counts of the rows that were kept, left out or harmed in preparing data, with a few examples of each."""

    def __init__(self) -> None:
        self.kept: Counter[int] = Counter()  # by corpus
        self.added: Counter[int] = Counter()  # likewise, the copies that augmentation has made
        self.with_context: Counter[int] = Counter()  # likewise, those that are kept with sentences before them
        self.documents: Counter[int] = Counter()  # by corpus
        self._blank = 0  # rows that were dropped with no text at all
        self._dropped: dict[str, Counter[int]] = {reason: Counter() for reason in REASONS}
        self._harmed: Counter[str] = Counter()
        self._shares: dict[str, float] = defaultdict(float)  # by harm, how many rows' worth of text it took
        self.place: tuple[int, ...] = ()  # how far the work has come, so that workers' examples can be put in order
        self._examples: dict[tuple[str, int], list[_Example]] = defaultdict(list)  # by reason and corpus
        self._lengths: tuple[Counter[int], ...] = (Counter(), Counter())  # by side

    def take_in(self, other: "Report") -> "Report":
        """Add another worker's counts and examples to this report, and return it."""
        self._blank += other._blank
        for counter, other_counter in zip(self._counters(), other._counters(), strict=True):
            counter.update(other_counter)
        for kind, share in other._shares.items():
            self._shares[kind] += share
        for key, examples in other._examples.items():
            self._examples[key] = sorted(self._examples[key] + examples, key=itemgetter(0))[:_EXAMPLES]
        return self

    def _counters(self) -> list[Counter]:
        return [
            self.kept,
            self.added,
            self.with_context,
            self.documents,
            self._harmed,
            *self._dropped.values(),
            *self._lengths,
        ]

    def drop(self, reason: str, pair: Pair) -> None:
        """Record that a pair is left out, for one of the `REASONS`."""
        self._dropped[reason][pair.corpus] += 1
        if not (pair.source.strip() or pair.target):
            self._blank += 1
        self._note_example(reason, pair)

    def harm(self, kind: str, pair: Pair, share: float) -> None:
        """Record that a pair is kept but loses this share of its text, to one of the `HARMS`."""
        self._harmed[kind] += 1
        self._shares[kind] += share
        self._note_example(kind, pair)

    def _note_example(self, reason: str, pair: Pair) -> None:
        """Keep a pair as an example of a reason or a harm, unless its corpus has enough of them."""
        examples = self._examples[reason, pair.corpus]
        if len(examples) < _EXAMPLES:
            examples.append((self.place, pair))

    def _examples_of(self, reason: str) -> list[Pair]:
        """Return the pairs that were kept as examples of a reason or a harm, from each corpus in turn."""
        return [pair for key in sorted(self._examples) if key[0] == reason for _, pair in self._examples[key]]

    def without(self, faults: dict[str, np.ndarray], examples: Examples, pairs: list[Pair]) -> Examples:
        """Return the examples that have no fault, and record each of the others under the first reason that it has.

        `faults` has a mask over the examples for each reason.
        """
        kept = np.ones(len(pairs), bool)
        for reason, has_fault in faults.items():
            for pair in compress(pairs, has_fault & kept):
                self.drop(reason, pair)
            kept &= ~has_fault
        self.with_context.update(pair.corpus for pair in compress(pairs, kept) if pair.earlier)
        return examples.take(kept.nonzero()[0])

    def keep(self, corpus: int, lengths: np.ndarray) -> None:
        """Record that examples of a corpus are kept, given their lengths, of shape [examples, 2]."""
        self.kept[corpus] += len(lengths)
        for counts, side in zip(self._lengths, lengths.T, strict=True):
            counts.update(side.tolist())

    @property
    def dropped(self) -> dict[str, int]:
        """The count of rows that were left out, by reason."""
        return {reason: counts.total() for reason, counts in self._dropped.items()}

    @property
    def tokens(self) -> list[int]:
        """The counts of source tokens and of target tokens that were kept."""
        return [sum(length * count for length, count in side.items()) for side in self._lengths]

    @property
    def longest(self) -> int:
        """The length in tokens of the longest source or target that was kept."""
        return max(length for side in self._lengths for length in side)

    def summary(self) -> str:
        """Return a phrase that says how many rows were left out for each reason."""
        reasons = [f"{count:,} {REASONS[reason]}" for reason, count in self.dropped.items() if count]
        return f"left out {'; '.join(reasons) or 'none'}"

    def check_loss(self, most: float) -> None:
        """Warn of harm, and refuse to go on if over this share of the text is lost."""
        harms = [
            f"{count:,} {HARMS[kind]}, losing {self._shares[kind] / count:.0%} of their text on average, "
            f"such as {self._example(kind)}"
            for kind, count in self._harmed.items()
        ]
        dropped = {reason: count for reason, count in self.dropped.items() if count and reason in _LOSSES}
        lost = sum(dropped.values()) - self._blank
        rows = self.kept.total() + lost
        share = min((lost + sum(self._shares.values())) / rows, 1)
        if share > most:
            drops = [f"{count:,} {REASONS[why]}, such as {self._example(why)}" for why, count in dropped.items()]
            raise UserError(
                f"{share:.0%} of the text of data.train would be lost. Of its {plural(rows, 'row')}, there are "
                f"{'; '.join([*drops, *harms])}. Mend the cause, or raise data.max_lost, which is {most:g}"
            )
        for harm in harms:
            log.warning("Of the %s of data.train, there are %s", plural(rows, "row"), harm)

    def check_no_corpus_is_lost(self) -> None:
        """Refuse a corpus that the filters leave nothing of. Beside larger ones, it would hardly count as a loss."""
        with_losses = {corpus for reason in _LOSSES for corpus in self._dropped[reason]}
        with_examples = {corpus for corpus, count in self.kept.items() if count > 0}
        for corpus in sorted(with_losses - with_examples):
            reason = max(REASONS, key=lambda why: self._dropped[why][corpus])
            if reason in _LOSSES:
                raise UserError(
                    f"nothing would be left of data.train.{corpus}, mostly for pairs {REASONS[reason]}. "
                    "Mend the cause or leave the corpus out, or set data.max_lost=1"
                )

    def _example(self, reason: str) -> str:
        """Return the first example of a reason or a harm, quoted for a message."""
        pair = self._examples_of(reason)[0]
        texts = " and ".join(repr(shortened(text)) for text in pair.row if text)
        return f"{texts or 'a blank'} in data.train.{pair.corpus}"

    def text(self, per_epoch: Sequence[int], names: Sequence[str]) -> str:
        """Return the text of report.txt: a table of the named corpora, examples of each reason, and a histogram."""
        sections = [self._table(per_epoch, names), *self._reasons(names), self._histogram()]
        return printable("\n\n".join(sections) + "\n")

    def _table(self, per_epoch: Sequence[int], names: Sequence[str]) -> str:
        """Return a table of each corpus's rows: those read, added, left out by reason, kept, and seen in an epoch."""
        rows = []
        shown = [reason for reason in REASONS if reason not in _FILTERS or self._dropped[reason]]
        for corpus, (name, quota) in enumerate(zip(names, per_epoch, strict=True)):
            counts = [*(self._dropped[reason][corpus] for reason in shown), self.kept[corpus]]
            added = [self.added[corpus]] if self.added.total() else []
            with_context = [self.with_context[corpus]] if self.with_context else []
            rows.append([name, sum(counts) - self.added[corpus], *added, *counts, *with_context, quota])
        titles = ["corpus", "read", *(["augmented"] if self.added.total() else []), *shown, "kept"]
        titles += ["with context", "an epoch"] if self.with_context else ["an epoch"]
        return tabulate(rows, titles, intfmt=",")

    def _reasons(self, names: Sequence[str]) -> Iterator[str]:
        """Yield a paragraph for each reason and harm that has occurred, with its count and its examples."""
        for reason, count in (self.dropped | {kind: self._harmed[kind] for kind in HARMS}).items():
            examples = "".join(_shown(pair, names[pair.corpus]) for pair in self._examples_of(reason))
            if count:
                yield f"{reason}: {count:,} {(REASONS | HARMS)[reason]}, such as{examples}"

    def _histogram(self) -> str:
        """Return a table, with bars, of how many sources and targets there are in each range of lengths."""
        width = -(-self.longest // _BINS)
        starts = range(1, self.longest + 1, width)
        bins = [[sum(side[length] for length in range(n, n + width)) for side in self._lengths] for n in starts]
        tallest = max(map(max, bins))
        rows = []
        for start, counts in zip(starts, bins, strict=True):
            row: list[str | int] = [f"{start}-{start + width - 1}"]
            for count in counts:
                bar_length = -(-count * _BAR // tallest)
                row += [count, "#" * bar_length]
            rows.append(row)
        return tabulate(rows, ["tokens", "sources", "", "targets", ""], intfmt=",")


def _shown(pair: Pair, corpus_name: str) -> str:
    """Return a pair as the report has it: its corpus, and then a line for each side."""
    return f"\n  {corpus_name}" + "".join(f"\n    {single_spaced(text[:_EXAMPLE_CHARACTERS])}" for text in pair.row)
