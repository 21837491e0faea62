"""Where a command's lines go: standard output, a pipe, or a file that appears only once it is whole."""

import hashlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any

from manyheads.data.corpora.inputs import COMPRESSORS
from manyheads.derived import MadeFrom, Origin
from manyheads.errors import Damaged, UserError
from manyheads.files import atomic_file, check_file, give_access_of, naming, sync
from manyheads.lease import Lease
from manyheads.wording import printable

log = logging.getLogger(__name__)


class Written(Origin):
    """How much of a file is safely on the disk. The checksum is of that much."""

    items: int = 0
    size: int = 0


@dataclass(frozen=True)
class LineOutput:
    """The destination of a command's lines: a file, or else standard output.

    It is made by the command's own process, which outlives its ranks and can clear up after them.
    """

    name: Path | None = None
    path: Path | None = None  # to write to meanwhile
    so_far: Written | None = None  # if the work can be resumed

    @classmethod
    @contextmanager
    def to(cls, name: Path | None, made_from: MadeFrom | None = None) -> Iterator["LineOutput"]:
        """Yield an output to the file `name`, or to standard output. A regular file appears only on success.

        With `made_from`, what is written stays after any failure, and the same work goes on from there.
        """
        is_open_already = name and name.parent in (Path("/dev"), Path("/dev/fd"))  # such as /dev/stdout
        if name is None or is_open_already or (name.exists() and not name.is_file()):
            yield cls(name, name)
            return
        target = name.resolve()
        if not target.parent.is_dir():
            raise UserError(f"cannot write {name}: there is no folder {name.parent}")
        if made_from is None:
            with atomic_file(target) as scratch:
                yield cls(name, scratch)
            return
        partial = target.with_name(f".{target.name}.partial")
        with Lease(partial.with_suffix(".lease"), wait=True) as lease, naming(name):
            so_far = _resumed(partial, made_from)
            give_access_of(target, partial)
            try:
                yield cls(name, partial, so_far)
                sync(partial)
                lease.check()
                partial.replace(target)
                _record_of(partial).unlink(missing_ok=True)
            finally:
                if not _record_of(partial).exists():
                    partial.unlink(missing_ok=True)

    def append(self, text: str, items: int) -> None:
        """Write `text` at the end of the output and, if the work can be resumed, record how far it has come.

        `items` counts all that are answered so far. Compressed parts that follow one another are one valid file.
        """
        digest = self._digest
        with naming(self.name or "standard output"), ExitStack() as stack:
            file = stack.enter_context(self.path.open("ab")) if self.path else sys.stdout.buffer
            content = self._encoded(printable(text) if file.isatty() else text)
            file.write(content)
            file.flush()
            if self.so_far and self.path:
                os.fsync(file.fileno())
                digest.update(content)
                reached = {"items": items, "size": file.tell(), "sha256": digest.hexdigest()}
                self.so_far.model_copy(update=reached).write(_record_of(self.path))

    def _encoded(self, text: str) -> bytes:
        """Return the text as UTF-8, compressed if the output's suffix calls for that."""
        compressor = COMPRESSORS.get(self.name.suffix.lower()) if self.name else None
        if not compressor:
            return text.encode()
        content = BytesIO()
        with compressor(content, "wb") as compressed:
            compressed.write(text.encode())
        return content.getvalue()

    @cached_property
    def _digest(self) -> Any:
        """The running checksum of a file that can be resumed. The rank that writes makes it, as it cannot be sent."""
        if not (self.so_far and self.path):
            return None
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256")


def _record_of(partial: Path) -> Path:
    """Return the path of the record that says how much of a partial file is safely written."""
    return partial.with_suffix(".progress")


def _resumed(partial: Path, made_from: MadeFrom) -> Written:
    """Return how far the same work has come. Whatever was written after the last record is cut off."""
    with suppress(Damaged, FileNotFoundError):
        written = Written.read(_record_of(partial))
        if written.made_from == made_from:
            os.truncate(partial, min(written.size, partial.stat().st_size))
            try:
                check_file(partial, written.sha256)
            except Damaged as error:
                log.warning("%s, so the work starts again", error)
            else:
                log.info("Resuming after line %s", f"{written.items:,}")
                return written
    _record_of(partial).unlink(missing_ok=True)
    partial.write_bytes(b"")
    return Written(made_from=made_from)
