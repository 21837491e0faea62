"""Starting ranks on this machine and seeing them to the end: when one fails, all end."""

import gc
import importlib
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
from typing import Any, NoReturn

import psutil

from manyheads.backends.choice import gpu_count
from manyheads.config import seams
from manyheads.errors import Failure, RankCrashed, Stopped
from manyheads.ranks.layout import Layout
from manyheads.ranks.logs import log_to_console
from manyheads.ranks.machine import end_with_parent
from manyheads.ranks.rank import Rank, RankWork, Result, as_failure

_GRACE_SECONDS = 2.0  # after a failure, for the others to end by themselves and so show which was the cause
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def start_local_ranks(
    work: RankWork[Result], layout: Layout, seconds: float, preload: Sequence[str] = (), can_fork: bool = True
) -> Result:
    """Run `work` on every rank and return rank 0's result. Ranks that are forked share the `preload` modules."""
    fork = can_fork and sys.platform == "linux" and not gpu_count()
    for module in preload if fork else ():
        importlib.import_module(module)
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    ranks: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for number in range(layout.ranks):
                receiver, sender = context.Pipe(duplex=False)
                arguments = (
                    work,
                    layout,
                    number,
                    f"file://{scratch}/store",
                    seconds,
                    sender,
                    seams.pack_user_classes(),
                )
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
    if failures := [(when, outcome) for when, outcome in outcomes.values() if isinstance(outcome, Failure)]:
        failure = min(failures, key=lambda entry: (isinstance(entry[1], RankCrashed), entry[0]))[1]
        if received and isinstance(failure, Stopped | _Killed):
            raise Stopped(str(failure) if isinstance(failure, Stopped) else "Stopped", received[0])
        raise failure
    return outcomes["rank 0"][1]


class _Killed(Failure):
    pass


def _collect(ranks: dict[Connection, BaseProcess]) -> dict[str, tuple[float, Any]]:
    """Each rank's result or failure, with its time. After a failure, only what comes soon."""
    outcomes: dict[str, tuple[float, Any]] = {}
    waiting, deadline = list(ranks), None
    while waiting and (ready := wait(waiting, deadline and max(deadline - time.time(), 0))):
        for receiver in [receiver for receiver in waiting if receiver in ready]:
            waiting.remove(receiver)
            process = ranks[receiver]
            try:
                outcomes[process.name] = receiver.recv()
            except EOFError:
                outcomes[process.name] = time.time(), _Killed(_cause_of_death(process))
            if isinstance(outcomes[process.name][1], Failure):
                deadline = deadline or time.time() + _GRACE_SECONDS
    return outcomes


def _cause_of_death(process: BaseProcess) -> str:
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
    """TERM or Ctrl-C asks the ranks to stop. A second Ctrl-C kills them."""
    received: list[int] = []

    def forward(number: int, _: Any) -> None:
        for process in processes:
            process.kill() if received and number == signal.SIGINT else process.terminate()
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
    number: int,
    address: str,
    seconds: float,
    parent: Connection,
    classes: dict[str, bytes],
) -> NoReturn:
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
        result = Rank.join(address, seconds, end).work(work, layout, seconds)
        end(None if number else result)
    except Exception as error:
        end(as_failure(error))
