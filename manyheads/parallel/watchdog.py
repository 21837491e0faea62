"""Ends a job that has stopped making progress, and says which rank is to blame."""

import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store

_TICK_SECONDS = 0.25
_ROLL_CALL_SECONDS = 5.0
_WAITING = "waiting for other ranks"
_COMMUNICATION_CODE = (f"torch{os.sep}distributed", f"deepspeed{os.sep}comm")

_PATIENCE = 30  # times the usual wait

_progress = threading.Event()
_is_patient = threading.Event()


def beat() -> None:
    """Tell the watchdog, if there is one, that this rank has finished a piece of work."""
    _progress.set()


@contextmanager
def patiently() -> Iterator[None]:
    """Have the watchdog wait far longer, for work that gives no sign of progress. Every rank must enter."""
    _is_patient.set()
    try:
        yield
    finally:
        beat()
        _is_patient.clear()


@contextmanager
def watching(store: "Store", rank: int, ranks: int, seconds: float, on_hang: Callable[[str], None]) -> Iterator[None]:
    """Call `on_hang` from another thread after `seconds` with no `beat`. The ranks compare notes in `store`."""
    done = threading.Event()

    def watch() -> None:
        idle = 0.0  # counted in ticks, so that a job that was suspended whole does not seem to have hung
        while not done.wait(_TICK_SECONDS):
            tick = _TICK_SECONDS / _PATIENCE if _is_patient.is_set() else _TICK_SECONDS
            idle = 0.0 if _progress.is_set() else idle + tick
            _progress.clear()
            if idle >= seconds:
                # The store may hang too, if its node is gone.
                faulthandler.dump_traceback_later(_ROLL_CALL_SECONDS * 4, exit=True, file=2)
                on_hang(f"no progress for {seconds:g} s (parallel.timeout_seconds): {_blame(store, rank, ranks)}")
                return

    thread = threading.Thread(target=watch, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()


def _blame(store: "Store", rank: int, ranks: int) -> str:
    """Return a phrase that names the ranks that likely caused a hang, after comparing notes with the others."""
    whereabouts = _whereabouts()
    try:
        notes = _roll_call(store, rank, ranks, whereabouts)
    except RuntimeError:
        return f"rank {rank} has lost touch with the first node"
    suspects = [f"rank {other} does not answer" for other in range(ranks) if other not in notes]
    if not suspects:
        # On CUDA every rank may seem busy, in a wait for the device: the rarest place is the likeliest cause.
        places = [note.partition(" is ")[2] for note in notes.values()]
        busy = [other for other in sorted(notes) if _WAITING not in notes[other]]
        busy.sort(key=lambda other: places.count(notes[other].partition(" is ")[2]))
        suspects = [f"rank {other} {notes[other]}" for other in busy]
    return "; ".join(suspects[:4]) or "every rank is waiting for another, so suspect the network"


def _roll_call(store: "Store", rank: int, ranks: int, whereabouts: str) -> dict[int, str]:
    """Post this rank's whereabouts in the store, and return those of every rank that posts in time, by rank."""
    notes = {rank: whereabouts}
    store.set(f"stalled/{rank}", whereabouts)
    deadline = time.monotonic() + _ROLL_CALL_SECONDS
    while len(notes) < ranks and time.monotonic() < deadline:
        time.sleep(_TICK_SECONDS)
        for other in set(range(ranks)) - set(notes):
            if store.check([f"stalled/{other}"]):
                notes[other] = store.get(f"stalled/{other}").decode()
    return notes


def _whereabouts() -> str:
    """Return a phrase with this host, and where its main thread is: waiting for other ranks, or in which function."""
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    innermost = stack[-1]
    waiting = any(code in innermost.filename for code in _COMMUNICATION_CODE)
    place = _WAITING if waiting else f"stuck in {innermost.name} ({innermost.filename}:{innermost.lineno})"
    return f"on {socket.gethostname()} is {place}"
