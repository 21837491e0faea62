"""One holder at a time for a folder on a shared file system. A dead holder's lease expires."""

import logging
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from filelock import SoftFileLease, Timeout

from manyheads.errors import Failure, UserError
from manyheads.files import naming

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 30


class Lease:
    """An exclusive hold on the folder of the lock file `path`, for the length of a `with` block.

    With `wait`, it queues behind a live holder. Without, it refuses.
    """

    def __init__(self, path: Path, wait: bool = False) -> None:
        self._path = path
        self._wait = wait
        # Another thread than the one that takes it may check it, as the writer of checkpoints does.
        self._lease = SoftFileLease(path, lease_duration=EXPIRY_SECONDS, heartbeat_interval=1, thread_local=False)

    def __enter__(self) -> Self:
        with suppress(Timeout), naming(self._path.parent, in_place_of=self._path):
            self._lease.acquire(timeout=0.3)  # enough to take over from a dead process of this machine
            return self
        owner = self._lease.owner
        renewed = self._last_renewal()
        holder = f"process {owner.pid} on {owner.hostname}" if owner else "another process"
        log.info("Waiting for the lease %s, held by %s", self._path, holder)

        def should_give_up() -> bool:
            """Return whether the holder has shown that it is alive, and this process is not to queue behind it."""
            return not self._wait and self._last_renewal() not in (renewed, None)

        with suppress(Timeout):
            self._lease.acquire(cancel_check=should_give_up)
            return self
        raise UserError(f"{self._path.parent} is in use by {holder}. Stop that process, or choose another run_dir")

    def _last_renewal(self) -> int | None:
        """Return when the lease's file last changed, in nanoseconds, or None if it cannot be read."""
        with suppress(OSError), self._path.open("rb") as file:  # opening makes NFS refresh what it knows of the file
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    def __exit__(self, *_: object) -> None:
        self._lease.release()

    def check(self) -> None:
        """Raise if this process no longer holds the lease.

        Call this before writing: a holder that was paused for long may have been replaced.

        It reads the lease's file, since the thread that renews it takes seconds to notice a loss.
        """
        owner = self._lease.owner
        if owner is None or owner.token != self._lease.token:
            raise self._loss()
        self.check_quickly()

    def check_quickly(self) -> None:
        """Raise if a loss has been noticed already. This does not touch the disk."""
        if self._lease.compromise:
            raise self._loss()

    def _loss(self) -> Failure:
        """Return the error that says that the lease is lost."""
        return Failure(f"this process lost its lease on {self._path.parent}, so it stops without writing there")


def is_held(path: Path) -> bool:
    """Return whether the lease at `path` has a live holder, as far as can be told without waiting."""
    with suppress(OSError), path.open("rb") as file:  # opening makes NFS refresh what it knows of the file
        owner = SoftFileLease(path).owner
        has_died_here = owner and owner.hostname == socket.gethostname() and not psutil.pid_exists(owner.pid)
        return not has_died_here and time.time() - os.fstat(file.fileno()).st_mtime < EXPIRY_SECONDS
    return False


def break_lease(path: Path, node: str) -> None:
    """Remove the lease at `path` if it is held from this node, whose ranks were ended. The next need not then wait."""
    owner = SoftFileLease(path).owner
    if owner and _short_name(owner.hostname) == _short_name(node):
        path.unlink(missing_ok=True)


def _short_name(host: str) -> str:
    """Return a host's name without its domain, and without the namespace that filelock adds in a container."""
    return host.partition("?")[0].partition(".")[0]
