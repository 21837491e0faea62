"""Starting ranks on this machine and seeing them to the end: when one fails, all end."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, NoReturn

import psutil

from manyheads.backends.choice import gpu_count
from manyheads.config import seams
from manyheads.errors import Failure, RankCrashed, Stopped
from manyheads.ranks.layout import Layout
from manyheads.ranks.logs import log_to_console
from manyheads.ranks.machine import end_with_parent, import_modules
from manyheads.ranks.rank import Rank, RankWork, Result, as_failure

_GRACE_SECONDS = 2.0  # after a failure, for the others to end by themselves and so show which was the cause
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def start_local_ranks(
    work: RankWork[Result], layout: Layout, seconds: float, preload: Sequence[str] = (), can_fork: bool = True
) -> Result:
    """Start a process for each rank of the layout, run `work` in all, and return rank 0's result.

    If any rank fails, all are ended and the cause is raised. `seconds` is the watchdog's limit for a rank that hangs.
    The `preload` modules are imported first, and only once for ranks that are forked.
    """
    fork = can_fork and sys.platform == "linux" and not gpu_count()
    if fork:
        import_modules(preload)
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    ranks: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for number in range(layout.ranks):
                receiver, sender = context.Pipe(duplex=False)
                address = f"file://{scratch}/store"
                arguments = (work, layout, preload, number, address, seconds, sender, seams.pack_user_classes())
                process = context.Process(target=_run_rank, args=arguments, name=f"rank {number}")
                process.start()
                ranks[receiver] = process
                sender.close()
            with _forwarding_signals(list(ranks.values())) as received:
                outcomes = _collect(ranks)
        finally:
            for process in ranks.values():
                process.kill()
                process.join()
    failures = [outcome for outcome in outcomes.values() if isinstance(outcome.value, Failure)]
    if failures:
        # The cause is the earliest failure, but a crash counts only if there is none of another kind.
        failure = min(failures, key=lambda outcome: (isinstance(outcome.value, RankCrashed), outcome.when)).value
        if received and isinstance(failure, Stopped | _Killed):
            raise Stopped(str(failure) if isinstance(failure, Stopped) else "Stopped", received[0])
        raise failure
    return outcomes["rank 0"].value


class _Killed(Failure):
    """The failure of a rank whose process ended without sending an outcome."""


class _Outcome(NamedTuple):
    """How one rank ended."""

    when: float  # as `time.time` gives it
    value: Any  # its result, or a `Failure`


def _collect(ranks: dict[Connection, BaseProcess]) -> dict[str, _Outcome]:
    """Wait for the ranks to end, and return their outcomes by process name. After a failure, wait only briefly."""
    outcomes: dict[str, _Outcome] = {}
    waiting = list(ranks)
    deadline = None
    while waiting:
        timeout = None if deadline is None else max(deadline - time.time(), 0)
        ready = wait(waiting, timeout)
        if not ready:
            break
        for receiver in [receiver for receiver in waiting if receiver in ready]:
            waiting.remove(receiver)
            process = ranks[receiver]
            try:
                outcome = _Outcome(*receiver.recv())
            except EOFError:
                outcome = _Outcome(time.time(), _Killed(_cause_of_death(process)))
            outcomes[process.name] = outcome
            if isinstance(outcome.value, Failure) and deadline is None:
                deadline = time.time() + _GRACE_SECONDS
    return outcomes


def _cause_of_death(process: BaseProcess) -> str:
    """Wait for a process to end, and return a message that names its signal or exit code."""
    process.join()
    code = process.exitcode or 0
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    if code == -signal.SIGKILL:
        cause += (
            ". If the machine ran out of memory, lower train.micro_batch_tokens, parallel.data or decode.batch_size"
        )
    return f"{process.name} on {socket.gethostname()} {cause}"


@contextmanager
def _forwarding_signals(processes: list[BaseProcess]) -> Iterator[list[int]]:
    """Pass signals on to the ranks during the block, and yield the list in which those received are noted.

    TERM or Ctrl-C asks the ranks to stop. A second Ctrl-C kills them.
    """
    received: list[int] = []

    def forward(number: int, _: Any) -> None:
        for process in processes:
            if received and number == signal.SIGINT:
                process.kill()
            else:
                process.terminate()
        received.append(number)

    before = [signal.signal(number, forward) for number in _SIGNALS]
    try:
        yield received
    finally:
        for number, handler in zip(_SIGNALS, before, strict=True):
            signal.signal(number, handler)


def _run_rank(
    work: RankWork,
    layout: Layout,
    preload: Sequence[str],
    number: int,
    address: str,
    seconds: float,
    parent: Connection,
    classes: dict[str, bytes],
) -> NoReturn:
    """Make this new process rank `number`, join the others, do the work, send the outcome to the parent, and exit."""

    def end(outcome: Any) -> NoReturn:
        with suppress(OSError):
            sys.stdout.flush()
        parent.send((time.time(), outcome))
        os._exit(0)

    gc.freeze()  # a collection would touch, and so copy, every page of objects that a fork shares
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes it on as TERM
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork has its parent's handler
    end_with_parent(getattr(multiprocessing.parent_process(), "pid", 0))
    log_to_console(number)
    count = str(layout.ranks)
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
    loopback = next(name for name in psutil.net_if_addrs() if name in ("lo", "lo0"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    try:
        seams.unpack_user_classes(classes)
        result = Rank.join(address, seconds, end).work(work, layout, seconds, preload)
        end(None if number else result)
    except Exception as error:
        end(as_failure(error))
