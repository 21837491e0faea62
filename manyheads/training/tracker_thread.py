"""A tracker that talks to a server, in a thread of its own. If the server is slow or down, no rank waits for it."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from manyheads.errors import first_line_of

log = logging.getLogger(__name__)

RETRY_SECONDS = 60.0
CLOSING_SECONDS = 60.0
_MOST_WAITING = 100_000  # logs; beyond that the oldest go, and metrics.jsonl still has them
_TRIES = 30  # of one log, since the fault may be its own


class TrackerThread:
    """A thread that starts one tracker, and sends it the metrics that are queued for it.

    `start` returns the tracker. It is tried until it works, and the logs wait in order meanwhile.
    """

    def __init__(self, name: str, start: Callable[[], Any]) -> None:
        self._name = name
        self._start = start
        self._waiting: deque[tuple[dict[str, float], int | None]] = deque(maxlen=_MOST_WAITING)
        self._has_news = threading.Event()
        self._is_closing = threading.Event()
        self._is_done = False
        self._thread = threading.Thread(target=self._run, name=f"tracker {name}", daemon=True)
        self._thread.start()

    def log(self, metrics: dict[str, float], step: int | None) -> None:
        """Queue the metrics for the tracker, without waiting."""
        self._waiting.append((metrics, step))
        self._has_news.set()

    def close(self) -> None:
        """Give the thread a limited time to send what is left, and warn if it does not finish."""
        self._is_closing.set()
        self._has_news.set()
        self._thread.join(CLOSING_SECONDS)
        if not self._is_done:
            log.warning("The tracker %s has not taken everything. The run's folder has it all", self._name)

    def _run(self) -> None:
        """Start the tracker, send it the logs as they come, and finish it once this is closed."""
        started: list[Any] = []
        while not self._succeeds("start", lambda: started.append(self._start()), is_retried=True):
            if self._is_closing.is_set():
                return
            self._is_closing.wait(RETRY_SECONDS)
        while self._waiting or not self._is_closing.is_set():
            if not self._waiting:
                self._has_news.wait()
                self._has_news.clear()
            elif not self._send(started[0], *self._waiting.popleft()):
                return
        self._is_done = self._succeeds("finish", started[0].finish, is_retried=False)

    def _send(self, tracker: Any, metrics: dict[str, float], step: int | None) -> bool:
        """Send one log, with retries. Return False if it fails while this is closing, and the thread should end."""
        for tries_left in reversed(range(_TRIES)):
            if self._succeeds("take the metrics", lambda: tracker.log(metrics, step=step), is_retried=tries_left > 0):
                break
            if self._is_closing.is_set():
                return False
            self._is_closing.wait(RETRY_SECONDS)
        return True

    def _succeeds(self, what: str, action: Callable[[], object], is_retried: bool) -> bool:
        """Run the action, and return whether it worked. An error is logged as a failure to do `what`."""
        try:
            action()
        except Exception as error:  # each library has its own
            sequel = ", and is tried again" if is_retried else ""
            log.warning("The tracker %s did not %s%s (%s)", self._name, what, sequel, first_line_of(error))
            return False
        return True
