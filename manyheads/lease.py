"""One holder at a time for a folder on a shared file system. A dead holder's lease expires."""

import logging
import os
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
        self._lease = SoftFileLease(path, lease_duration=EXPIRY_SECONDS, heartbeat_interval=1)

    def __enter__(self) -> Self:
        with suppress(Timeout):
            self._lease.acquire(timeout=0.3)  # enough to take over from a dead process of this machine
            return self
        owner, renewed = self._lease.owner, self._last_renewal()
        holder = f"process {owner.pid} on {owner.hostname}" if owner else "another process"
        log.info("Waiting for the lease %s, held by %s", self._path, holder)
        with suppress(Timeout):
            self._lease.acquire(cancel_check=lambda: not self._wait and self._last_renewal() not in (renewed, None))
            return self
        raise UserError(f"{self._path.parent} is in use by {holder}. Stop that process, or choose another run_dir")

    def _last_renewal(self) -> int | None:
        with suppress(OSError), self._path.open("rb") as file:  # opening makes NFS refresh what it knows of the file
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    def __exit__(self, *_: object) -> None:
        self._lease.release()

    def check(self) -> None:
        """Call before writing: a holder that was paused for long may have been replaced."""
        if self._lease.compromise:
            raise Failure(f"this process lost its lease on {self._path.parent}, so it stops without writing there")
