"""Finding the columns of a table of preferences: a source, a chosen text and a rejected one."""

from collections.abc import Callable
from dataclasses import replace

from manyheads.data.corpora.columns import Role, Side

FORMATS = ("tsv", "csv", "jsonl", "json", "parquet")  # whose first row shows their columns


def preference_sides(
    plain: list[Side], rejected: str | None, has: Callable[[list[Side]], bool], is_wanted: bool, is_for_training: bool
) -> list[Side] | None:
    """Return the three columns to read, or None if the table is read by its `plain` ones.

    `rejected` is the entry's name for that column, and `has` says whether the table has some columns. `is_wanted` says
    whether the loss learns from preferences. A column headed `chosen` then comes before one of the target's language.
    """
    source, target = plain[:2]
    source = source._replace(role=replace(source.role, headings={*source.role.headings, "prompt"}))
    worse = Side(Role("rejected", (), target.role.content, is_input=False), None, rejected or "rejected")
    by_chosen = [source, target._replace(column=target.column or "chosen"), worse]
    by_target = [source, target, worse]
    is_needed = rejected or (is_wanted and is_for_training)
    if not is_needed and (len(plain) > 2 or (is_for_training and has(plain))):
        return None
    candidates = (by_chosen, by_target) if is_wanted else (by_target, by_chosen)
    return next((sides for sides in candidates if has(sides)), by_chosen if is_needed else None)
