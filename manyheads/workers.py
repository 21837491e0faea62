"""Processes that share a piece of work through a common folder. Every one makes the same calls, in the same order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TypeVar

Result = TypeVar("Result")


class Workers:
    """The processes that share a piece of work. This base class is one process alone.

    A job of several overrides `once` and `each`, and a failure in either is raised in all.
    """

    rank = 0
    count = 1
    ranks: int | None = None  # those that a launcher has started. With None, any count can be

    def once(self, action: Callable[[], Result]) -> Result:
        """Run `action` in one process, and give every process its result."""
        return action()

    def each(self, action: Callable[[], Result]) -> list[Result]:
        """Run `action` in every process, and give every process all the results, by rank."""
        return [action()]

    @contextmanager
    def held_by_first(self, manager: AbstractContextManager) -> Iterator[None]:
        """Have the first process alone hold `manager` around the block. All wait for it to enter, and to leave."""

        def enter(stack: ExitStack) -> None:
            stack.enter_context(manager)

        with ExitStack() as stack:
            self.once(partial(enter, stack))
            yield
            self.once(stack.close)


ONE_WORKER = Workers()
