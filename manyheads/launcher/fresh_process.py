"""Work for the Python interface, done in a new process just as a command is.

Training changes a process for good: its signal handlers, allocator, environment and process groups. And ranks cannot
be forked from one that has used a GPU or torch's threads, as a notebook has.
"""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import IO, Any, TypeVar, cast

from manyheads.config import seams
from manyheads.errors import Failure, explained
from manyheads.ranks.job import LocalJob, current_job
from manyheads.ranks.logs import log_to_console
from manyheads.ranks.machine import end_with_parent, let_waiting_threads_sleep

Result = TypeVar("Result")
_calls = itertools.count()


def in_fresh_process(work: Callable[[LocalJob], Result]) -> Result:
    """Call `work` in a new Python process, and return its result or raise its `Failure`. `work` must pickle.

    What it prints goes to `sys.stderr`, so a notebook shows it. Ctrl-C has it save and stop, and is then raised.
    """
    variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "MANYHEADS_CALL": str(next(_calls))}
    with tempfile.TemporaryFile() as file:  # the work goes in, and its outcome comes back
        _write(file, (seams.pack_user_classes(), work))
        with subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", __name__, str(file.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            pass_fds=[file.fileno()],
            start_new_session=True,  # so that it gets a terminal's Ctrl-C once, from here
            errors="replace",
        ) as process:
            _relay(process)
        if process.returncode:
            raise Failure(f"manyheads' process ended with code {process.returncode}; its output above says why")
        file.seek(0)
        outcome = pickle.load(file)
    if isinstance(outcome, Failure):
        raise outcome
    return outcome


def _relay(process: subprocess.Popen) -> None:
    """Copy the process's output to `sys.stderr` until it ends. Ctrl-C is passed on to it, and raised after its end."""
    try:
        for line in cast(IO[str], process.stdout):
            print(line, end="", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)
        _relay(process)
        raise


def _write(file: IO[bytes], value: Any) -> None:
    """Pickle a value at the start of the file, and rewind the file for its reader."""
    file.seek(0)
    pickle.dump(value, file)
    file.flush()
    file.seek(0)


def _main(descriptor: int, parent: int) -> None:
    """Be the fresh process: read the work from the open file, do it, write its outcome there, and exit."""
    end_with_parent(parent)
    let_waiting_threads_sleep()
    with os.fdopen(descriptor, "r+b") as file:
        classes, work = pickle.load(file)
        seams.unpack_user_classes(classes)
        job = current_job()
        log_to_console(job.rank)
        try:
            with explained():
                outcome = work(job)
                job.wait_for_all()
        except Failure as failure:
            outcome = failure
        _write(file, outcome)
    os._exit(0)  # an orderly exit could wait for ranks that are gone


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
