"""Ends a job that has stopped making progress, and says which rank is to blame."""

import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from manyheads.errors import NodeFault

if TYPE_CHECKING:
    from torch.distributed import Store

_TICK_SECONDS = 0.25
_ROLL_CALL_SECONDS = 5.0
_WAITING = "waiting for other ranks"
_COMMUNICATION_CODE = (f"torch{os.sep}distributed", f"deepspeed{os.sep}comm")

_PATIENCE = 30  # times the usual wait

_progress = threading.Event()
_is_patient = threading.Event()
_flight_folders: list[Path] = []


def beat() -> None:
    """Tell the watchdog, if there is one, that this rank has finished a piece of work."""
    _progress.set()


def keep_flight_records_in(folder: Path) -> None:
    """After a hang, have this rank write torch's record of its latest collectives into this folder."""
    _flight_folders[:] = [folder]


def _write_flight_record(rank: int) -> None:
    """Write the collectives that this rank has begun, and whether each has ended: NCCL's, and those of gloo."""
    from torch._C import _distributed_c10d as c10d

    for folder in _flight_folders:
        for library, name in (("nccl", "_dump_nccl_trace_json"), ("gloo", "_dump_fr_trace_json")):
            with suppress(AttributeError, OSError, RuntimeError):  # a build for CPUs has no NCCL
                record = getattr(c10d, name)()
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{library}-{rank}.json").write_bytes(record)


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
def watching(
    store: "Store", rank: int, ranks: int, seconds: float, on_hang: Callable[[NodeFault], None]
) -> Iterator[None]:
    """Call `on_hang` from another thread after `seconds` with no `beat`. The ranks compare notes in `store`."""
    done = threading.Event()

    def watch() -> None:
        idle = 0.0  # counted in ticks, so that a job that was suspended whole does not seem to have hung
        has_posted = False
        while not done.wait(_TICK_SECONDS):
            tick = _TICK_SECONDS / _PATIENCE if _is_patient.is_set() else _TICK_SECONDS
            idle = 0.0 if _progress.is_set() else idle + tick
            _progress.clear()
            # A rank that has hung gives up first, so the others, which worked on for a while, must answer ahead of it.
            if has_posted != (idle >= seconds / 2):
                has_posted = not has_posted
                threading.Thread(target=_post if has_posted else _withdraw, args=(store, rank), daemon=True).start()
            if idle >= seconds:
                # The store may hang too, if its node is gone.
                faulthandler.dump_traceback_later(_ROLL_CALL_SECONDS * 4, exit=True, file=2)
                _write_flight_record(rank)
                blame, suspects = _blame(store, rank, ranks)
                message = f"no progress for {seconds:g} s (parallel.timeout_seconds): {blame}"
                on_hang(NodeFault(message, suspects, is_a_hang=True))
                return

    thread = threading.Thread(target=watch, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()


def _post(store: "Store", rank: int) -> None:
    """Answer a roll call that may be coming, and keep the flight record. It has a thread, since the store may hang."""
    _write_flight_record(rank)
    with suppress(RuntimeError):
        store.set(f"stalled/{rank}", _whereabouts())


def _withdraw(store: "Store", rank: int) -> None:
    """Take back what `_post` has said, since the rank has gone on."""
    with suppress(RuntimeError):
        store.delete_key(f"stalled/{rank}")


def _blame(store: "Store", rank: int, ranks: int) -> tuple[str, list[int]]:
    """Return a phrase that names the ranks that likely caused a hang, and those that most likely did."""
    whereabouts = _whereabouts()
    try:
        notes = _roll_call(store, rank, ranks, whereabouts)
    except RuntimeError:
        return f"rank {rank} has lost touch with the first node", [rank]
    silent = [other for other in range(ranks) if other not in notes]
    if silent:
        return "; ".join(f"rank {other} does not answer" for other in silent[:4]), silent
    # On CUDA every rank may seem busy, in a wait for the device: the rarest place is the likeliest cause.
    places = {other: note.partition(" is ")[2] for other, note in notes.items()}
    counts = Counter(places.values())
    busy = sorted((other for other in sorted(notes) if places[other] != _WAITING), key=lambda n: counts[places[n]])
    if not busy:
        return "every rank is waiting for another, so suspect the network", []
    rarest = [other for other in busy if counts[places[other]] == counts[places[busy[0]]]]
    return "; ".join(f"rank {other} {notes[other]}" for other in busy[:4]), rarest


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
