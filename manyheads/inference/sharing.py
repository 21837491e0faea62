"""Chunks of input, answered by all the copies of a model. Each copy gets only its share, and works on it alone."""

import logging
import time
from collections.abc import Callable, Iterable

from manyheads.inference.chunks import Read
from manyheads.inference.output import LineOutput
from manyheads.parallel.grid import Grid
from manyheads.parallel.watchdog import beat
from manyheads.ranks.logs import kept_warnings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 60


def answer_chunks(
    read: Read, answer: Callable[[list, int], Iterable[str]], share: int, to: LineOutput, grid: Grid
) -> None:
    """`answer` is from some items and the first one's number, to lines. A copy has up to `share` items at a time."""
    world, copies = grid.on_the_host() if grid.world.size > 1 else grid.world, grid.data.size
    first = done = world.from_first(lambda: to.so_far.items if to.so_far else 0)
    chunks, chunk, start = read(done, share * copies), list[object](), time.monotonic()
    reported = start

    def take_next() -> int | None:
        chunk[:] = taken = next(chunks, [None])
        return None if taken == [None] else len(taken)

    while (size := world.from_first(take_next)) is not None:
        beat()
        bounds = [size * copy // copies for copy in range(copies + 1)]
        owners = (rank // grid.tensor.size % copies for rank in range(world.size))
        own = world.scatter([chunk[bounds[n] : bounds[n + 1]] for n in owners] if grid.is_main else None, 0)
        with kept_warnings() as warnings:
            text = "".join(f"{line}\n" for line in answer(own, done + bounds[grid.data.rank] + 1))
        speaks = not (grid.tensor.rank or grid.pipeline.rank)
        found, done = world.merged([(text, warnings)] * speaks, list.__add__), done + size
        if grid.is_main:
            for warning in (warning for _, some in found for warning in some):
                log.warning("%s", warning)
            if size:
                to.append("".join(text for text, _ in found), done)
        if to.path and (now := time.monotonic()) - reported > _SECONDS_BETWEEN_REPORTS:
            log.info(f"{done:,} lines are done, at {(done - first) / (now - start):,.1f} a second")
            reported = now
    if grid.is_main and not done:
        to.append("", 0)
