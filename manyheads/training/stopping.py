"""Requests to save and stop. The handlers only set a flag; the ranks agree on it at the end of a step."""

import os
import signal
from contextlib import suppress
from pathlib import Path

# A folder through which a batch script and its ranks talk, since torchrun passes on neither USR1 nor exit codes.
ATTEMPT_VARIABLE = "MANYHEADS_ATTEMPT"
SAVE_MINUTES_VARIABLE = "MANYHEADS_SAVE_MINUTES"

_received: list[int] = []


def listen_for_stop() -> None:
    """Have SIGTERM and SIGINT be noted for `stop_signal`, and no longer end the process."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: _received.append(received))


def stop_signal() -> int:
    """Return the number of the first signal to stop that this process got, or 0."""
    return _received[0] if _received else 0


def stop_file_exists() -> bool:
    """Return whether the batch script, if there is one, has asked for a stop by leaving a file."""
    return ATTEMPT_VARIABLE in os.environ and Path(os.environ[ATTEMPT_VARIABLE], "stop").exists()


def most_unsaved_seconds() -> float:
    """Return the longest that a job may go without saving, which is infinite unless its script sets it.

    Such a checkpoint is only to resume from, and so does not change the average.
    """
    return 60 * float(os.environ.get(SAVE_MINUTES_VARIABLE) or "inf")


def leave_marker(name: str) -> None:
    """Tell the batch script, if there is one, how this attempt ended."""
    if ATTEMPT_VARIABLE in os.environ:
        with suppress(OSError):
            Path(os.environ[ATTEMPT_VARIABLE], name).touch()
