"""Where a sentence surely ends. A cut in the wrong place harms a translation far more than a missing one."""

from collections.abc import Iterator

import regex
import sentencex

from manyheads.data.corpora.tokenised import is_unspaced

# The languages that write an ordinal as a number and a full stop.
_WITH_ORDINAL_DOTS = {"bs", "cnr", "cs", "da", "de", "dsb", "et", "eu", "fi", "fo", "gsw", "hr", "hsb", "hu", "is"}
_WITH_ORDINAL_DOTS |= {"kl", "lb", "lv", "nb", "nn", "no", "pl", "se", "sk", "sl", "sr", "tr"}
_CONTEXT = 40  # characters on each side of a cut
_BEFORE_A_DOT = regex.compile(r"(?r)(?P<word>[\w.\ufffc]*)\.\s*\Z")
_ORDINAL = regex.compile(r"(?:\d{1,3}\.)*\d{1,3}|[IVXLC]{1,7}|\ufffc")
_ABBREVIATION = regex.compile(
    r"\p{LC}|(?:\p{L}{1,3}\.)+\p{L}{1,3}|[B-DF-HJ-NP-TV-XZb-df-hj-np-tv-xz][b-df-hj-np-tv-xz]{1,3}"
    r"|[Pp]rof|[Dd]ipl|[Ii]ng|[Uu]niv|[Aa]kad"
)
_WITHOUT_A_SPACE = regex.compile(r"[.!?][^\w\s]*\Z")
_FIRST_CHARACTER = regex.compile(r"[\w\ufffc]")
_QUOTATION_GOES_ON = regex.compile(r"[\u300d\u300f\uff09]\Z")
_LONGEST_ABBREVIATION = 6


def sentence_starts(text: str, lang: str) -> Iterator[int]:
    """Yield the index at which each sentence but the first begins. U+FFFC in the text stands for a placeholder.

    sentencex proposes the places. Each is looked for in the text, so that nothing is lost whatever it leaves out.
    """
    done = 0
    last_start = 0
    for sentence in filter(None, map(str.strip, sentencex.segment(lang, text))):
        start = text.find(sentence, done)
        if start < 0:
            continue
        before = text[max(start - _CONTEXT, last_start) : start]
        if done and _is_sure(before, text[start : start + _CONTEXT], lang):
            last_start = start
            yield start
        done = start + len(sentence)


def _is_sure(before: str, after: str, lang: str) -> bool:
    """Return whether a sentence surely ends between these texts."""
    first = _FIRST_CHARACTER.search(after)
    if not first or first[0].islower() or not any(map(str.isalpha, before)):
        return False
    if _WITHOUT_A_SPACE.search(before) and not is_unspaced([first[0]]):  # as in a name or an address
        return False
    if _QUOTATION_GOES_ON.search(before) and regex.match(r"\p{Hiragana}", after):
        return False
    ending = _BEFORE_A_DOT.search(before)
    if not ending:
        return True
    word = ending["word"]
    if _ABBREVIATION.fullmatch(word) or (lang in _WITH_ORDINAL_DOTS and _ORDINAL.fullmatch(word)):
        return False
    # Before a number, a short word may be an abbreviation that nobody has listed.
    return first[0].isalpha() or len(word) > _LONGEST_ABBREVIATION
