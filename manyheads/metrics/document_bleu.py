"""Document-level BLEU (d-BLEU, Liu et al., 2020): sacreBLEU's BLEU with each document as one segment."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from manyheads.config.score import DOCUMENT_BLEU, ScoreConfig
from manyheads.metrics.base import Lines
from manyheads.metrics.bleu import Bleu


def document_bleu(
    answers: Lines, references: Sequence[Lines], documents: Sequence[int], lang: str, wanted: ScoreConfig
) -> dict[str, Any]:
    """Return the score and its signature by name. `documents` has the number of each answer's document."""
    runs = [list(places) for _, places in groupby(range(len(answers)), documents.__getitem__)]
    with_text = [[place for place in run if any(lines[place].strip() for lines in references)] for run in runs]
    runs = [run for run, places in zip(runs, with_text, strict=True) if places]  # not the blank lines between them

    def whole(lines: Lines) -> list[str]:
        return [" ".join(lines[place] for place in run) for run in runs]

    # A reference that lacks some of a document's sentences would make its translation seem long enough.
    complete = [
        [
            text if all(lines[place].strip() for place in places) or lines is references[0] else ""
            for text, places in zip(whole(lines), filter(None, with_text), strict=True)
        ]
        for lines in references
    ]
    result = Bleu(lang, ScoreConfig(tokenize=wanted.tokenize))(whole(answers), complete)
    return {DOCUMENT_BLEU: result["bleu"], f"{DOCUMENT_BLEU}_signature": f"documents:{len(runs)}|{result['signature']}"}
