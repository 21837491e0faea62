"""One holder at a time for a folder on a shared file system. A dead holder's lease expires."""

import logging
import socket
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import SoftFileLease, Timeout

from manyheads.errors import Failure, UserError

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 30


class Lease:
    """With `wait`, queues behind a live holder. Without, refuses."""

    def __init__(self, path: Path, wait: bool = False) -> None:
        self._path = path
        self._wait = wait
        self._lease = SoftFileLease(path, lease_duration=EXPIRY_SECONDS, heartbeat_interval=EXPIRY_SECONDS / 10)

    def __enter__(self) -> Self:
        with suppress(Timeout):
            self._lease.acquire(timeout=0.5)  # enough to take over from a dead process of this machine
            return self
        owner = self._lease.owner
        holder = f"process {owner.pid} on {owner.hostname}" if owner else "another process"
        if self._wait or not owner or owner.hostname != socket.gethostname():
            log.info("Waiting for %s to give up %s, or for its lease to expire", holder, self._path.parent)
            with suppress(Timeout):
                self._lease.acquire(timeout=-1 if self._wait else EXPIRY_SECONDS * 1.2)
                return self
        raise UserError(f"{self._path.parent} is in use by {holder}. Stop that process, or choose another run_dir")

    def __exit__(self, *_: object) -> None:
        self._lease.release()

    def check(self) -> None:
        """Call before writing: a holder that was paused for long may have been replaced."""
        if self._lease.compromise:
            raise Failure(f"this process lost its lease on {self._path.parent}, so it stops without writing there")
