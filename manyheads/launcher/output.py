"""Where a command's lines go: standard output, a pipe, or a file that appears only once it is whole."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from manyheads.data.corpora.inputs import COMPRESSORS
from manyheads.errors import UserError
from manyheads.files import atomic_file, naming


class Output(NamedTuple):
    """It is made by the command's own process, which outlives its ranks and can clear up after them."""

    name: Path | None = None
    path: Path | None = None  # to write to meanwhile

    @classmethod
    @contextmanager
    def to(cls, name: Path | None) -> Iterator["Output"]:
        is_open_already = name and name.parent in (Path("/dev"), Path("/dev/fd"))  # such as /dev/stdout
        if name is None or is_open_already or (name.exists() and not name.is_file()):
            yield cls(name, name)
            return
        if not name.resolve().parent.is_dir():
            raise UserError(f"cannot write {name}: there is no folder {name.parent}")
        with atomic_file(name.resolve()) as scratch:
            yield cls(name, scratch)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with naming(self.name or "standard output"), ExitStack() as stack:
            file = stack.enter_context(self.path.open("ab")) if self.path else sys.stdout.buffer
            compressor = COMPRESSORS.get(self.name.suffix.lower()) if self.name else None
            yield stack.enter_context(compressor(file, "wb")) if compressor else file
