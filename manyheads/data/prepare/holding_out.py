"""A validation set that is held out of the training data: single pairs, or whole documents where a corpus has them."""

from collections import defaultdict

from manyheads.data.corpora.corpus import Corpus
from manyheads.data.corpora.documents import numbered
from manyheads.data.manifest import HeldOut
from manyheads.data.prepare.shuffle import Pair, ShuffledPairs
from manyheads.data.tokenizers.base import with_prefix
from manyheads.errors import UserError

_Document = tuple[int, int]  # the numbers of its corpus and of itself


def hold_out(pairs: ShuffledPairs, size: int) -> list[Pair]:
    """Return the first `size` of the shuffled pairs, no two with one source. Refuse if none would be left.

    A pair of a document brings all of that document, in its order, so the last one may take the count beyond `size`.
    """
    firsts = _first_pairs(pairs, size)
    documents = _documents_of(firsts, pairs, size)
    held: list[Pair] = []
    for pair in firsts:
        if len(held) < size:
            held += documents.pop(document, []) if (document := _document_of(pair)) else [pair]
    if not held:
        raise UserError(f"data.valid={size} takes whole documents, and these are longer: raise it, or give a corpus")
    return held


def _first_pairs(pairs: ShuffledPairs, size: int) -> list[Pair]:
    chosen: dict[str, Pair] = {}
    for pair, _ in pairs:
        chosen.setdefault(pair.source.casefold(), pair)
        if len(chosen) > size:
            return list(chosen.values())[:size]
    raise UserError(f"data.valid={size} would leave nothing to train on: data.train has {len(chosen)} usable sources")


def _documents_of(firsts: list[Pair], pairs: ShuffledPairs, most: int) -> dict[_Document, list[Pair]]:
    """Return all the pairs of each document that one of `firsts` is in, unless it has more than `most`."""
    documents: dict[_Document, list[Pair]] = {document: [] for document in filter(None, map(_document_of, firsts))}
    for pair, _ in pairs if documents else ():
        document = _document_of(pair)
        if pair.place and document in documents:
            documents[document].append(pair._replace(place=pair.place._replace(earlier=())))
            if len(documents[document]) > most:
                del documents[document]
    return {document: sorted(found, key=lambda pair: pair.place or ()) for document, found in documents.items()}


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
            documents=list(numbered(map(_document_of, pairs))) if any(pair.place for pair in pairs) else [],
            source_lang=source_lang or "",
            target_lang=target_lang or "",
        )
        for (source_lang, target_lang), pairs in sets.items()
    ]
