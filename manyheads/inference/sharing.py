"""Chunks of input, answered by all the copies of a model. Each copy gets only its share, and works on it alone."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from manyheads.documents.faults import Tally
from manyheads.inference.chunks import Read
from manyheads.inference.output import LineOutput
from manyheads.parallel.grid import Grid
from manyheads.parallel.watchdog import beat
from manyheads.ranks.logs import kept_warnings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 60


class Answer(NamedTuple):
    """What is written for one item of the input, with the faults that it has and its line there."""

    text: str  # with any line end
    faults: Sequence[str] = ()
    line: int = 0


def answer_chunks(
    read: Read, answer: Callable[[list, int], Iterable[str | Answer]], share: int, to: LineOutput, grid: Grid
) -> None:
    """Answer all of the input, and write the lines in its order. Every rank must call this.

    The first rank reads a chunk and deals it out, up to `share` items to each copy of the model. `answer` takes some
    items and the first one's number, and returns their lines or their answers. Items that `to` already has are skipped.
    """
    world = grid.on_the_host() if grid.world.size > 1 else grid.world
    copies = grid.data.size
    done_before = world.from_first(lambda: to.so_far.items if to.so_far else 0)
    done = done_before
    chunks = read(done, share * copies)
    chunk: list = []  # only the first rank fills it
    tally = Tally()
    start = time.monotonic()
    reported = start

    def take_next() -> int | None:
        """Read the next chunk into `chunk`, and return its size, or None at the end of the input."""
        taken = next(chunks, None)
        if taken is None:
            return None
        chunk[:] = taken
        return len(taken)

    while (size := world.from_first(take_next)) is not None:
        beat()
        bounds = [size * copy // copies for copy in range(copies + 1)]
        copy_of_each_rank = (rank // grid.tensor.size % copies for rank in range(world.size))
        shares = [chunk[bounds[copy] : bounds[copy + 1]] for copy in copy_of_each_rank] if grid.is_main else None
        items = world.scatter(shares, 0)
        first_number = done + bounds[grid.data.rank] + 1
        with kept_warnings() as warnings:
            answers = [Answer(f"{each}\n") if isinstance(each, str) else each for each in answer(items, first_number)]
        text = "".join(each.text for each in answers)
        faults = [(fault, each.line) for each in answers for fault in each.faults]
        speaks_for_its_copy = grid.tensor.rank == 0 and grid.pipeline.rank == 0
        results = world.merged([(text, warnings, faults)] if speaks_for_its_copy else [], list.__add__)
        done += size
        if grid.is_main:
            for _, warnings_of_copy, faults_of_copy in results:
                for warning in warnings_of_copy:
                    log.warning("%s", warning)
                for fault, line in faults_of_copy:
                    tally.add(fault, line)
            if size:
                to.append("".join(text for text, *_ in results), done)
        now = time.monotonic()
        if to.path and now - reported > _SECONDS_BETWEEN_REPORTS:
            log.info(f"{done:,} lines are done, at {(done - done_before) / (now - start):,.1f} a second")
            reported = now
    if grid.is_main and not done:
        to.append("", 0)
    if tally.counts:
        log.warning("%s%s", tally.summary(), " (counted since the work was resumed)" if done_before else "")
