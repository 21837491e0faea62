"""Files that manyheads makes from others, and can make again: translations, scores and the like.

Each has a hidden record beside it, with the content that it was made from and its own checksum. So a file that is
stale, cut short or someone else's is never taken for a result.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from manyheads.errors import Damaged
from manyheads.files import Record, check_file, set_aside, sha256_of_file, write_text

log = logging.getLogger(__name__)

MadeFrom = dict[str, str]  # a fingerprint of each input, by its role


class Origin(Record):
    """The record of a derived file."""

    made_from: MadeFrom = {}
    sha256: str = ""  # empty until the file is there


@dataclass(frozen=True)
class DerivedFile:
    """A file that is made from others, with the hidden record that vouches for it."""

    path: Path

    @property
    def _origin_file(self) -> Path:
        """The path of the hidden record beside the file."""
        return self.path.with_name(f".{self.path.name}.origin")

    @property
    def is_ours(self) -> bool:
        """Whether manyheads has written under this name, however the file or its record is now."""
        return self._origin_file.exists()

    def checked(self) -> MadeFrom:
        """Return what the file was made from. Raise `Damaged` unless it is just as it was written."""
        origin = Origin.read(self._origin_file)
        check_file(self.path, origin.sha256)
        return origin.made_from

    def made_from(self) -> MadeFrom | None:
        """Return what the file was made from, or None if it is not there or not whole."""
        try:
            return self.checked()
        except Damaged:
            return None

    def make_way(self) -> None:
        """Claim the name for a new file. One that has changed since it was written is kept under another name."""
        if self.is_ours and self.path.exists():
            try:
                if Origin.read(self._origin_file).sha256:
                    self.checked()
            except Damaged as error:
                log.warning("%s. It is made again, and the old file is kept as %s", error, set_aside(self.path).name)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        Origin().write(self._origin_file)

    def record(self, made_from: MadeFrom) -> None:
        """Vouch for the file that has just been written, by recording its checksum and what it was made from."""
        Origin(made_from=made_from, sha256=sha256_of_file(self.path)).write(self._origin_file)

    def write_text(self, text: str, made_from: MadeFrom) -> None:
        """Write the file as this text, and record what it was made from."""
        self.make_way()
        write_text(self.path, text)
        self.record(made_from)
