"""The ways a command ends early, each with its exit code."""

import errno
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from manyheads.wording import safe_to_show

TIMEOUT_SECONDS = 480.0  # by default, a job with no progress for this long has hung
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # in the messages of torch's allocators


class Failure(Exception):
    """An error that its message explains in full, so no traceback is shown."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(safe_to_show(message))


class UserError(Failure):
    """A mistake in the config, the files or the command line."""

    exit_code = 2


class Damaged(UserError):
    """The error for a stored file that is missing, or is not what was written."""


class Diverged(Failure):
    """The failure of a run whose weights are of no use. To start it again would give the same."""


class NodeFault(Failure):
    """A failure for which the nodes of some `ranks` may be to blame, or surely are if that `is_certain`."""

    def __init__(
        self, message: str, ranks: Sequence[int] = (), is_certain: bool = False, is_a_hang: bool = False
    ) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
        self.is_certain = is_certain
        self.is_a_hang = is_a_hang


class RankCrashed(NodeFault):
    """An error that was not foreseen. When one rank fails, its peers soon fail like this too."""


class Stopped(Failure):
    """The end of a command that was asked to stop, by a signal or else by the stop file."""

    def __init__(self, message: str, signal: int = 0) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal if signal else 0


def first_line_of(error: BaseException) -> str:
    """Return an error's type and the start of its message, for a line of the log."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"


@contextmanager
def explained() -> Iterator[None]:
    """Turn Ctrl-C within the block into `Stopped`, and a file that cannot be used into a `UserError`."""
    try:
        yield
    except KeyboardInterrupt:
        raise Stopped("Stopped", signal.SIGINT) from None
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects
    except OSError as error:
        raise about_a_file(error) from None


def is_refused_write(error: BaseException) -> bool:
    """Return whether the error says that a disk is full or may not be written to. Trying again would not help."""
    return isinstance(error, OSError) and error.errno in _CANNOT_WRITE


def about_a_file(error: OSError) -> UserError:
    """Return the system's error as a message that names the file."""
    message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if is_refused_write(error):
        message += ". Make room or allow access there, or choose another place"
    return UserError(message)


@contextmanager
def unwinding_on_term() -> Iterator[None]:
    """Have SIGTERM raise `Stopped` within the block, so that what is half written is cleared away.

    It does nothing outside the main thread, or if the signal has a handler already.
    """

    def stop(number: int, _frame: object) -> None:
        raise Stopped("Stopped", number)

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def on_out_of_memory(advice: str) -> Iterator[None]:
    """Turn running out of memory within the block into a `UserError` that ends with this advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        says_so = any(sign in str(error) for sign in _OUT_OF_MEMORY)
        if isinstance(error, MemoryError) or says_so:
            raise UserError(f"out of memory {advice}") from None
        raise
