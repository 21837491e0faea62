"""Where a command's lines go: standard output, a pipe, or a file that appears only once it is whole."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from manyheads.data.corpora.inputs import COMPRESSORS
from manyheads.errors import Damaged, UserError
from manyheads.files import Record, atomic_file, naming, sync
from manyheads.lease import Lease

log = logging.getLogger(__name__)


class Written(Record):
    """How much of a file is safely on the disk."""

    work: str  # a fingerprint of the input, the model and the settings
    items: int = 0
    size: int = 0


class Output(NamedTuple):
    """It is made by the command's own process, which outlives its ranks and can clear up after them."""

    name: Path | None = None
    path: Path | None = None  # to write to meanwhile
    so_far: Written | None = None  # if the work can be resumed

    @classmethod
    @contextmanager
    def to(cls, name: Path | None, work: str | None = None) -> Iterator["Output"]:
        """With `work`, what is written stays after any failure, and the same work goes on from there."""
        is_open_already = name and name.parent in (Path("/dev"), Path("/dev/fd"))  # such as /dev/stdout
        if name is None or is_open_already or (name.exists() and not name.is_file()):
            yield cls(name, name)
            return
        if not (target := name.resolve()).parent.is_dir():
            raise UserError(f"cannot write {name}: there is no folder {name.parent}")
        if work is None:
            with atomic_file(target) as scratch:
                yield cls(name, scratch)
            return
        partial = target.with_name(f".{target.name}.partial")
        with Lease(partial.with_suffix(".lease"), wait=True), naming(name):
            so_far = _resumed(partial, work)
            try:
                yield cls(name, partial, so_far)
                sync(partial)
                partial.replace(target)
                _record_of(partial).unlink(missing_ok=True)
            finally:
                if not _record_of(partial).exists():
                    partial.unlink(missing_ok=True)

    def append(self, text: str, items: int) -> None:
        """`items` are all that are answered so far. Compressed parts that follow one another are one valid file."""
        with naming(self.name or "standard output"), ExitStack() as stack:
            file = stack.enter_context(self.path.open("ab")) if self.path else sys.stdout.buffer
            if compressor := COMPRESSORS.get(self.name.suffix.lower()) if self.name else None:
                with compressor(file, "wb") as compressed:
                    compressed.write(text.encode())
            else:
                file.write(text.encode())
            file.flush()
            if self.so_far and self.path:
                os.fsync(file.fileno())
                Written(work=self.so_far.work, items=items, size=file.tell()).write(_record_of(self.path))


def _record_of(partial: Path) -> Path:
    return partial.with_suffix(".progress")


def _resumed(partial: Path, work: str) -> Written:
    """Whatever was written after the last record is cut off."""
    so_far = Written(work=work)
    with suppress(Damaged, FileNotFoundError):
        if (found := Written.read(_record_of(partial))).work == work and partial.stat().st_size >= found.size:
            so_far = found
            log.info("Resuming after line %s", f"{found.items:,}")
    if not so_far.items:
        _record_of(partial).unlink(missing_ok=True)
    with partial.open("ab") as file:
        file.truncate(so_far.size)
    return so_far
