"""Requests to save and stop. The handlers only set a flag; the ranks agree on it at the end of a step."""

import os
import signal
from pathlib import Path

STOP_FILE_VARIABLE = "MANYHEADS_STOP_FILE"

_received: list[int] = []


def listen_for_stop() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: _received.append(received))


def stop_signal() -> int:
    """The first signal that came, or 0."""
    return _received[0] if _received else 0


def stop_file_exists() -> bool:
    return bool(path := os.environ.get(STOP_FILE_VARIABLE)) and Path(path or "").exists()
