"""How far back a translation's context reaches in the input of `translate`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, NamedTuple, get_args

from manyheads.errors import UserError

Scope = Literal["none", "line", "paragraph", "file"]


class Setting(NamedTuple):
    """How some lines or passages belong together."""

    documents: Sequence[int] = ()  # the number of each one's document, if they are translated with context
    done: int = 0  # how many of the first are there only as the context of the others


def checked_scope(scope: Scope | None, default: Scope, tokens: int) -> Scope:
    """Return the scope for a model with this many tokens of context. Refuse one that it cannot honour."""
    if scope not in (None, *get_args(Scope)):
        raise UserError(f"the context must be one of {', '.join(get_args(Scope))}, and not {scope!r}")
    if not tokens and scope not in (None, "none"):
        raise UserError(f"this model was trained without data.context, so it cannot use that of a {scope}")
    return (scope or default) if tokens else "none"


def documents_of_lines(lines: Sequence[str], scope: Scope) -> list[int]:
    """Return the number of each line's document, or no numbers if no context is wanted."""
    if scope == "none":
        return []
    return list(accumulate(int(scope == "line" or (scope == "paragraph" and not line.strip())) for line in lines))


def documents_of_passages(count: int, scope: Scope) -> list[int]:
    """Do the same for a file's passages. Each is a paragraph, a cue, a cell or a string."""
    if scope == "none":
        return []
    return [0] * count if scope == "file" else list(range(count))
