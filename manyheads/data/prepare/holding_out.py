"""A validation set that is held out of the training data: single pairs, or whole documents where a corpus has them."""

from collections import defaultdict
from operator import attrgetter

from manyheads.data.corpora.corpus import Corpus
from manyheads.data.corpora.documents import numbered
from manyheads.data.manifest import HeldOut
from manyheads.data.prepare.shuffle import Pair, ShuffledPairs
from manyheads.data.tokenizers.base import with_prefix
from manyheads.errors import UserError

_LONGEST_DOCUMENT = 5000  # pairs. A longer one is more likely a whole corpus

_Document = tuple[int, int]  # the numbers of its corpus and of itself


def hold_out(pairs: ShuffledPairs, size: int) -> list[Pair]:
    """Return the first `size` of the shuffled pairs, no two with one source. Refuse if none would be left.

    A pair brings all of its document, in its order, so the last may take the count beyond `size`. One of a document
    that is far too long for that comes alone.
    """
    firsts = _first_pairs(pairs, size)
    lengths = _lengths_of_documents(firsts, pairs, size)
    documents: dict[_Document, list[Pair]] = {}
    singles = []
    count = 0
    for pair in firsts:
        document = _document_of(pair)
        if count >= size or document in documents:
            continue
        if document in lengths:
            documents[document] = []
            count += lengths[document]
        else:
            singles.append(pair._replace(place=None))
            count += 1
    for pair, _ in pairs if documents else ():
        if pair.place and (document := _document_of(pair)) in documents:
            documents[document].append(pair._replace(place=pair.place._replace(earlier=())))
    return [*singles, *(pair for found in documents.values() for pair in sorted(found, key=attrgetter("place")))]


def _first_pairs(pairs: ShuffledPairs, size: int) -> list[Pair]:
    chosen: dict[str, Pair] = {}
    for pair, _ in pairs:
        chosen.setdefault(pair.source.casefold(), pair)
        if len(chosen) > size:
            return list(chosen.values())[:size]
    raise UserError(f"data.valid={size} would leave nothing to train on: data.train has {len(chosen)} usable sources")


def _lengths_of_documents(firsts: list[Pair], pairs: ShuffledPairs, size: int) -> dict[_Document, int]:
    """Return the count of pairs in each document that one of `firsts` is in, unless it is too long to hold out."""
    lengths = dict.fromkeys(filter(None, map(_document_of, firsts)), 0)
    total = 0
    for pair, _ in pairs if lengths else ():
        total += 1
        if (document := _document_of(pair)) in lengths:
            lengths[document] += 1
    most = max(size, min(_LONGEST_DOCUMENT, total // 2))
    return {document: length for document, length in lengths.items() if length <= most}


def _numbers_of_stretches(pairs: list[Pair]) -> list[int]:
    """Number the runs of pairs that were neighbours in one document. A gap that cleaning has left begins a new one."""
    return list(
        numbered(
            pair.place and (pair.corpus, pair.place.document, pair.place.row - index)
            for index, pair in enumerate(pairs)
        )
    )


def _document_of(pair: Pair) -> _Document | None:
    return (pair.corpus, pair.place.document) if pair.place else None


def by_languages(held: list[Pair], corpora: list[Corpus]) -> list[HeldOut]:
    """Return the pairs that were held out as validation sets, one for each pair of languages."""
    sets: dict[tuple, list[Pair]] = defaultdict(list)
    for pair in held:
        sets[corpora[pair.corpus].languages].append(pair)
    compares = corpora[0].data.has_preferences
    return [
        HeldOut(
            rows=[(with_prefix(corpora[pair.corpus].prefix, pair.source), pair.target) for pair in pairs],
            rejected=[pair.further[0] for pair in pairs] if compares else [],
            documents=_numbers_of_stretches(pairs) if any(pair.place for pair in pairs) else [],
            source_lang=source_lang or "",
            target_lang=target_lang or "",
        )
        for (source_lang, target_lang), pairs in sets.items()
    ]
