"""What is left out of the training data, and why. Validation and test sets never come through here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice, repeat

from manyheads.data.corpora.corpus import SCORES, Corpus
from manyheads.data.corpora.tokenised import RAW_TEXT_ADVICE, SAMPLE_LINES, warn_if_tokenised, whatever_the_tokens
from manyheads.data.prepare.filters import filters_for
from manyheads.data.prepare.report import Report
from manyheads.data.prepare.shuffle import Pair, ShuffledPairs
from manyheads.data.task_data import TaskData
from manyheads.errors import UserError


class Unseen:
    """The texts of some rows, which training must not have. Both sides count, since a corpus may run the other way."""

    def __init__(self, rows: Iterable[Sequence[str]], task: TaskData) -> None:
        self._has_two_sides = task.target_is_text and not task.answers_recur
        self._texts = {whatever_the_tokens(text) for row in rows for text in (row if self._has_two_sides else row[:1])}

    def __contains__(self, pair: Pair) -> bool:
        sides = pair.row if self._has_two_sides else [pair.source]
        return bool(self._texts) and not self._texts.isdisjoint(map(whatever_the_tokens, sides))


def clean_text(
    corpora: Sequence[Corpus], unseen: Unseen, labels: Counter[str], report: Report, reader: int, readers: int
) -> Iterator[Pair]:
    """Yield the pairs that pass the checks that need no tokenizer and no other pair, and record the rest in `report`.

    The labels of every row are counted into `labels`. Several readers take the rows in turn.
    """
    for number, corpus in enumerate(corpora):
        # Within one language, as in correcting or simplifying, an unchanged sentence is a right answer.
        drop_copies = corpus.data.clean.copies and len(set(corpus.languages)) == 2
        labels_in = corpus.task.labels_in
        rows = corpus.rows(share=slice(reader, None, readers))
        first = list(islice(rows, SAMPLE_LINES if corpus.task.target_is_text else 0))
        for side, lines in zip(("source", "target"), zip(*first, strict=True), strict=False):
            warn_if_tokenised(lines, f"The {side} of {corpus.key}", RAW_TEXT_ADVICE)
        filters = filters_for(corpus)
        has_preferences = corpus.data.has_preferences
        keeps_further = corpus.task.training_columns or corpus.has_links or has_preferences  # and not references
        by_model = corpus.data.clean.score if SCORES in corpus.models else None
        reference = corpus.reference(slice(reader, None, readers)) if corpus.data.reference else repeat(())
        scores = corpus.scores(slice(reader, None, readers)) if by_model else repeat(0.0)
        if not reader:
            corpus.check_languages(first)
        for place, row, score, of_reference in zip(count(reader, readers), chain(first, rows), scores, reference):
            report.place = (0, number, place)
            pair = Pair(
                number, row[0], row[1] if len(row) > 1 else "", (*row[2:], *of_reference) if keeps_further else ()
            )
            source, target = pair.row
            row_labels = labels_in(target) if target else ()
            if row_labels:
                labels.update(row_labels)
            if not all(row[:2]) or source.isspace():
                report.drop("empty", pair)
            elif has_preferences and row[2] in ("", target):
                report.drop("no_preference", pair)
            elif drop_copies and source.casefold() == target.casefold():
                report.drop("copy", pair)
            elif pair in unseen:
                report.drop("overlap", pair)
            elif reason := next((reason for reason, drops in filters.items() if drops(source, target)), None):
                report.drop(reason, pair)
            elif by_model and score < by_model.least:
                report.drop("score", pair)
            else:
                yield pair


def hold_out(pairs: ShuffledPairs, size: int) -> list[Pair]:
    """Return the first `size` of the shuffled pairs, no two with one source, to validate on.

    Refuse if that would leave nothing to train on.
    """
    chosen: dict[str, Pair] = {}
    for pair, _ in pairs:
        chosen.setdefault(pair.source.casefold(), pair)
        if len(chosen) > size:
            return list(chosen.values())[:size]
    raise UserError(f"data.valid={size} would leave nothing to train on: data.train has {len(chosen)} usable sources")


def for_training(pairs: ShuffledPairs, held: list[Pair], task: TaskData, report: Report) -> Iterator[Pair]:
    """Yield the shuffled pairs without duplicates, and without the held-out ones or any that share a sentence.

    Those that are left out are recorded in `report`.
    """
    unseen = Unseen((pair.row for pair in held), task)
    chosen = set(held)
    for pair, is_duplicate in pairs:
        if is_duplicate:
            report.drop("duplicate", pair)
        elif pair in unseen:
            report.drop("held_out" if pair in chosen else "overlap", pair)
        else:
            yield pair
