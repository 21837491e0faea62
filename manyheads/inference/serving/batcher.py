"""The queue of requests, from which all that are waiting are translated as one batch."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

Kind = TypeVar("Kind", bound=Hashable)

MOST_WAITING = 256  # requests
_CHARACTERS_A_BATCH = 20_000  # so that a crowd of long requests does not all wait for its last
_GATHERING_SECONDS = 0.03


class Overloaded(Exception):
    """The error that too many requests are waiting."""


class _Job(NamedTuple):
    """The texts of one request, and the place for their translations."""

    kind: Hashable
    texts: list[str]
    result: Future[list[str]]


class Batcher(Generic[Kind]):
    """A queue of requests. Those of one kind, such as one pair of languages, are translated together."""

    def __init__(self, translate: Callable[[Kind, list[str]], list[str]]) -> None:
        self._translate: Callable = translate
        self._waiting: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._is_closed = False

    def submit(self, kind: Kind, texts: list[str]) -> Future[list[str]]:
        """Queue some texts, and return the future of their translations. To cancel it takes them out of the queue."""
        job = _Job(kind, texts, Future())
        with self._changed:
            if len(self._waiting) >= MOST_WAITING:
                raise Overloaded
            self._waiting.append(job)
            self._changed.notify()
        return job.result

    def close(self) -> None:
        """Let `work` return."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def work(self) -> None:
        """Answer batch after batch, until another thread calls `close`."""
        expected = 1
        while not self._is_closed:
            jobs = self._next_batch(expected)
            results = self._results(jobs)
            with self._changed:
                expected = len(jobs) + len(self._waiting)
            for job, result in zip(jobs, results, strict=True):
                if isinstance(result, Exception):
                    job.result.set_exception(result)
                else:
                    job.result.set_result(result)

    def _next_batch(self, expected: int) -> list[_Job]:
        """Wait for a request, and return it with those that can share its batch.

        Clients that have just been answered mostly ask again at once. Without a short wait for the `expected` count,
        they would split into two crowds that take turns, with batches of half the size.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if self._is_closed:
                return []
            self._changed.wait_for(lambda: len(self._waiting) >= expected, _GATHERING_SECONDS)
            kind = self._waiting[0].kind
            jobs: list[_Job] = []
            later: deque[_Job] = deque()
            characters = 0
            for job in self._waiting:
                size = sum(map(len, job.texts))
                if job.kind != kind or (jobs and characters + size > _CHARACTERS_A_BATCH):
                    later.append(job)
                elif job.result.set_running_or_notify_cancel():
                    jobs.append(job)
                    characters += size
            self._waiting = later
        return jobs

    def _results(self, jobs: list[_Job]) -> list[list[str] | Exception]:
        """Return each job's translations or its error. One request that fails does not fail the others."""
        if not jobs:
            return []
        try:
            translations = iter(self._translate(jobs[0].kind, [text for job in jobs for text in job.texts]))
        except Exception as error:
            return [error] if len(jobs) == 1 else [result for job in jobs for result in self._results([job])]
        return [[next(translations) for _ in job.texts] for job in jobs]
