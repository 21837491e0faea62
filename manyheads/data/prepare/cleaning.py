"""What is left out of the training data, and why. Validation and test sets never come through here."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, islice, repeat, takewhile

from manyheads.config.resolved import DataSpec
from manyheads.data.context import Earlier, Recent
from manyheads.data.corpora.corpus import SCORES, Corpus
from manyheads.data.corpora.inputs import Row
from manyheads.data.corpora.tokenised import RAW_TEXT_ADVICE, SAMPLE_LINES, warn_if_tokenised, whatever_the_tokens
from manyheads.data.prepare.filters import filters_for
from manyheads.data.prepare.report import Report
from manyheads.data.prepare.shuffle import InDocument, Pair, ShuffledPairs
from manyheads.data.task_data import TaskData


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

    The labels of every row are counted into `labels`. Several readers take the rows in turn, or else the documents.
    """
    for number, corpus in enumerate(corpora):
        labels_in = corpus.task.labels_in
        fault_of = _fault_finder(corpus, unseen)
        keeps_further = corpus.task.training_columns or corpus.has_links or corpus.data.has_preferences
        recent = Recent(corpus.task.context)
        latest = None
        for place, document, row, score, of_reference in _own_rows(corpus, reader, readers):
            report.place = (0, number, place)
            further = (*row[2:], *of_reference) if keeps_further else ()  # and not references
            pair = Pair(number, row[0], row[1] if len(row) > 1 else "", further)
            row_labels = labels_in(pair.target) if pair.target else ()
            if row_labels:
                labels.update(row_labels)
            if reason := fault_of(row, pair, score):
                report.drop(reason, pair)
                recent.forget()
            elif document is None:
                yield pair
            else:
                if document != latest:
                    report.documents[number] += 1
                latest = document
                earlier = _if_chosen(recent.before(document), pair, corpus.data)
                yield pair._replace(place=InDocument(document, place, earlier))
                recent.add(document, *pair.row)


def _own_rows(corpus: Corpus, reader: int, readers: int) -> Iterator[tuple[int, int | None, Row, float, Sequence[str]]]:
    """Yield a reader's rows, each as its number, its document's, itself, its score, and its reference's numbers."""
    share = slice(0, None, 1) if corpus.documents else slice(reader, None, readers)
    rows = corpus.rows(share=share)
    first = list(islice(rows, SAMPLE_LINES if corpus.task.target_is_text else 0))
    for side, lines in zip(("source", "target"), zip(*first, strict=True), strict=False):
        warn_if_tokenised(lines, f"The {side} of {corpus.key}", RAW_TEXT_ADVICE)
    if not reader:
        corpus.check_languages(first)
    scores = corpus.scores(share) if SCORES in corpus.models else repeat(0.0)
    reference = corpus.reference(share) if corpus.data.reference else repeat(())
    documents = corpus.documents.numbers() if corpus.documents else repeat(None)
    for entry in zip(count(share.start, share.step), documents, chain(first, rows), scores, reference):
        document = entry[1]
        if document is None or document % readers == reader:
            yield entry


def _fault_finder(corpus: Corpus, unseen: Unseen) -> Callable[[Row, Pair, float], str | None]:
    """Return a function that says why a row is left out, if it is, from the row, its pair and its score."""
    # Within one language, as in correcting or simplifying, an unchanged sentence is a right answer.
    drop_copies = corpus.data.clean.copies and len(set(corpus.languages)) == 2
    has_preferences = corpus.data.has_preferences
    filters = filters_for(corpus)
    by_model = corpus.data.clean.score if SCORES in corpus.models else None

    def fault_of(row: Row, pair: Pair, score: float) -> str | None:
        source, target = pair.row
        if not all(row[:2]) or source.isspace():
            return "empty"
        if has_preferences and row[2] in ("", target):
            return "no_preference"
        if drop_copies and source.casefold() == target.casefold():
            return "copy"
        if pair in unseen:
            return "overlap"
        if reason := next((reason for reason, drops in filters.items() if drops(source, target)), None):
            return reason
        return "score" if by_model and score < by_model.least else None

    return fault_of


def _if_chosen(earlier: Earlier, pair: Pair, data: DataSpec) -> Earlier:
    """Return a pair's earlier sentences if it is among those that are trained with them. The text and seed decide."""
    digest = hashlib.blake2b(f"{data.seed}\t{pair.source}\t{earlier[:1]}".encode(), digest_size=4).digest()
    return earlier if int.from_bytes(digest) < data.context_share * 2**32 else ()


def for_training(pairs: ShuffledPairs, held: list[Pair], task: TaskData, report: Report) -> Iterator[Pair]:
    """Yield the shuffled pairs without duplicates, and without the held-out ones or any that share a sentence.

    Those that are left out are recorded in `report`. A context ends where it would have such a sentence.
    """
    unseen = Unseen((pair.row for pair in held), task)
    chosen = {pair._replace(place=None) for pair in held}
    for pair, is_duplicate in pairs:
        if is_duplicate:
            report.drop("duplicate", pair)
        elif pair in unseen:
            report.drop("held_out" if pair._replace(place=None) in chosen else "overlap", pair)
        elif held and pair.place:
            earlier = takewhile(lambda row: Pair(0, *row) not in unseen, pair.earlier)
            yield pair._replace(place=pair.place._replace(earlier=tuple(earlier)))
        else:
            yield pair
