"""Text that another tool has tokenised or cut into subwords. manyheads expects, and scores, text as people write it."""

import html
import logging
import re
from collections.abc import Sequence

from manyheads.wording import shortened

log = logging.getLogger(__name__)

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han: the scripts that put no spaces between words.
UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
SAMPLE_LINES = 2000
RAW_TEXT_ADVICE = "manyheads cuts text itself, and a model expects text like its training data: give it the raw text"
SCORE_ADVICE = "Its scores are not comparable with those of raw text, though their signature is the same: detokenise it"

_SIGNS = {
    "cut into subwords": re.compile(r"@@ |^\u2581|\w ##\w"),
    "tokenised": re.compile(r"\w \.$|\w , |&apos;|&quot; | @-@ "),
}
_LEAST_SHARE = 0.3
_MARKS = re.compile("[&@#\u2581`'\u00ab\u00bb\u2018-\u201e]")
_QUOTES = re.compile("``|''|[\u00ab\u00bb\u201c-\u201e]")
_LETTER = rf"[^\W{UNSPACED}]"
_SPACE_NOT_BETWEEN_WORDS = re.compile(rf" (?:(?!{_LETTER})|(?<!{_LETTER} ))")


def warn_if_tokenised(lines: Sequence[str], origin: object, consequence: str) -> None:
    """Warn if many of the first lines look tokenised or cut into subwords.

    The warning names `origin`, and ends with `consequence`.
    """
    sample = [line for line in lines[:SAMPLE_LINES] if line.strip()]
    for kind, sign in _SIGNS.items():
        matching = list(filter(sign.search, sample))
        if len(matching) > _LEAST_SHARE * len(sample):
            counts = f"{len(matching):,} of its first {len(sample):,} lines"
            example = shortened(matching[0])
            log.warning("%s looks %s: %s, such as %r. %s", origin, kind, counts, example, consequence)
            return


def is_unspaced(lines: Sequence[str]) -> bool:
    """Return whether the first lines are mostly in a script that puts no spaces between words."""
    sample = "".join(lines[:SAMPLE_LINES])
    return 2 * len(re.findall(f"[{UNSPACED}]", sample)) > len(sample)


def whatever_the_tokens(text: str) -> str:
    """Return a key for comparing texts, the same for a text and for its lower-cased, tokenised or subword copies."""
    if _MARKS.search(text):
        if "\u2581" in text:
            text = text.replace(" ", "").replace("\u2581", " ")
        text = text.replace("@@ ", "").replace("##AT##-##AT##", "-").replace(" ##", "").replace("@-@", "-")
        text = _QUOTES.sub('"', html.unescape(text)).replace("\u2019", "'").replace("\u2018", "'")
        text = text.replace(" n't", "n't")
    return _SPACE_NOT_BETWEEN_WORDS.sub("", text.casefold())
