"""Messages go to standard error, around any progress bar. While training they also go to the run's log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from pathlib import Path

from tqdm import tqdm

from manyheads.wording import safe_to_show

_log = logging.getLogger("manyheads")


class _Console(logging.Handler):
    """A handler that writes to standard error around any progress bar, and shows each warning only once."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = safe_to_show(record.getMessage())
        if record.levelno == logging.WARNING:
            if message in self._warned:
                return
            self._warned.add(message)
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a closed pipe or a full disk must not get in the way of a save
            tqdm.write(prefix + message, sys.stderr)


class _LogFile(logging.FileHandler):
    """A handler that writes a run's log, with text made safe to show."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the record's line with secrets hidden and control characters spelt out."""
        return safe_to_show(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """Say nothing of a full disk. The console has the message, and the next save names the cause."""


def log_to_console(rank: int = 0) -> None:
    """Send the package's messages to standard error. Other ranks than the first speak only of errors."""
    _log.handlers = [_Console()]
    _log.setLevel(logging.DEBUG if rank == 0 else logging.ERROR)
    _log.propagate = False


@contextmanager
def kept_warnings() -> Iterator[list[str]]:
    """Hold back the block's messages, and yield a list that has its warnings and errors once the block ends.

    It works on any rank, so that the first can show them.
    """
    warnings: list[str] = []
    handlers_before = _log.handlers
    level_before = _log.level
    keeper = BufferingHandler(sys.maxsize)
    _log.handlers = [keeper]
    _log.setLevel(logging.WARNING)
    try:
        yield warnings
    finally:
        warnings += [record.getMessage() for record in keeper.buffer]
        _log.handlers = handlers_before
        _log.setLevel(level_before)


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append the package's messages to this file too, each with its time, during the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _LogFile(path, encoding="utf-8", delay=True, errors="replace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _log.addHandler(handler)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        with suppress(OSError):
            handler.close()
