"""What makes the scores against some references mislead."""

import logging
from collections.abc import Mapping, Sequence

from manyheads.data.corpora.tokenised import SCORE_ADVICE, warn_if_tokenised

log = logging.getLogger(__name__)


def check_references(references: Mapping[str, Sequence[str]]) -> None:
    """Warn of references that look tokenised or have blank lines. Each comes under its name for a message."""
    for name, lines in references.items():
        warn_if_tokenised(lines, name, SCORE_ADVICE)
        if blank := [number for number, line in enumerate(lines, 1) if not line.strip()]:
            log.warning(
                "%s is blank in %s of its %s lines, such as line %d. %s",
                name,
                f"{len(blank):,}",
                f"{len(lines):,}",
                blank[0],
                "The other references serve there" if len(references) > 1 else "Any translation there counts as wrong",
            )
