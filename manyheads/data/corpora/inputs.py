"""Files to read: plain or compressed, on disk or in an archive. Nothing is ever extracted under its own name."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from manyheads.errors import UserError
from manyheads.files import cache_folder

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_EXPANSION = 300  # text shrinks 3 to 30 times
FREE_EXPANSION_BYTES = 64 << 20
_CHUNK = 1 << 20
_FEW_MATCHES = 2
_OPEN_ARCHIVES = 4
_Zip = tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {  # by how the file starts
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}
COMPRESSORS: dict[str, Callable[..., Any]] = {  # by suffix, from an open file and a mode
    ".gz": lambda file, mode: gzip.GzipFile("", mode, fileobj=file, mtime=0),
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
}
_COMPRESSED_SUFFIX = r"(\.(gz|bz2|xz|zst|zstd))+$"
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)
_POSITIONS: ContextVar[dict[Path, int] | None] = ContextVar("positions", default=None)


@contextmanager
def positions_in_files() -> Iterator[dict[Path, int]]:
    """Yield a table that follows, within the block, how far each file that is not in an archive has been read."""
    positions: dict[Path, int] = {}
    token = _POSITIONS.set(positions)
    try:
        yield positions
    finally:
        _POSITIONS.reset(token)


class Input(NamedTuple):
    """A file to read: one on disk, or a member of the archive at `path`."""

    path: Path
    member: str | None = None
    glob: str | None = None  # that matched it, among many others of its archive

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @property
    def name(self) -> PurePosixPath:
        """The file's own name, in lower case and without the suffix of its compression."""
        return PurePosixPath(re.sub(_COMPRESSED_SUFFIX, "", posixpath.basename(str(self)).lower()))

    @property
    def is_archive(self) -> bool:
        return self.name.suffix in (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tzst")

    def check_expansion(self, size: int) -> None:
        """Refuse the file if `size` bytes, once decompressed, is too many times its size on disk."""
        if size > FREE_EXPANSION_BYTES and self.path.is_file() and size > MAX_EXPANSION * self.path.stat().st_size:
            raise UserError(
                f"{self} expands to over {MAX_EXPANSION} times its size, which is the limit. "
                "If it really is a corpus, unpack it first"
            )

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Open the file as a stream of its decompressed bytes. An error in reading it becomes a `UserError`."""
        with self._explaining(), ExitStack() as stack:
            file: Any = stack.enter_context(self.path.open("rb"))
            if self.member is None:
                yield self._decompressed(file)
                return
            is_zip = file.peek(2).startswith(b"PK") and zipfile.is_zipfile(self.path)
            if is_zip or self.glob:
                state = self.path, self.path.stat().st_ctime_ns, os.getpid()
                archive = _opened_zip(*state) if is_zip else _tar_as_zip(self.glob, *state)
                yield self._decompressed(stack.enter_context(_zip_member(self, *archive)))
            else:
                tar = self._decompressed(file)
                member = next((content for name, content in _tar_files(tar) if name == self.member), None)
                if member is None:
                    raise _no_member(self)
                yield self._decompressed(member)
                _drain(tar)

    def members(self) -> Iterator[str]:
        """Yield the names of this archive's files, but for hidden ones."""
        with self._explaining():
            if self.member is None and self.name.suffix == ".zip":
                with zipfile.ZipFile(self.path) as archive:
                    yield from _zip_files(archive)
            else:
                yield from (name for name, _ in self.tar_files())

    def tar_files(self) -> Iterator[tuple[str, Any]]:
        """Yield the name of each file in this tar, and a stream of its content, to be read before the next."""
        with self.open() as tar:
            yield from _tar_files(tar)

    def _decompressed(self, file: Any) -> io.BufferedReader:
        """Return a stream of the file's bytes, decompressed if its first bytes show that it is compressed."""
        head = file.peek(16)
        opener = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), None)
        return io.BufferedReader(_Checked(opener(file) if opener else file, file, self), _CHUNK)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turn an error in reading or decompressing within the block into a `UserError` that names this file."""
        try:
            yield
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.strerror:
                raise UserError(f"cannot read {self}: {error.strerror}") from None
            raise UserError(f"{self} is damaged or cut short: {error}") from None


class Place(NamedTuple):
    """Where a row is, for a message."""

    file: Input
    where: str
    word_lines: Sequence[int] = ()  # if each word has a line
    document: int = 0  # how often the file has parted documents before it: by its markup, or by a table's blank lines

    def __str__(self) -> str:
        return f"{self.file}, {self.where}"

    def of_word(self, number: int) -> str:
        """Return, for a message, where the row's word with this index is: its own line if it has one."""
        return f"{self.file}, line {self.word_lines[number]}" if self.word_lines else str(self)


Row = tuple[str, ...]
Placed = tuple[Place, Row]


class _Checked(io.RawIOBase):
    """A stream that holds another to the limit on expansion, and explains its errors wherever it is read."""

    def __init__(self, stream: Any, stored: Any, origin: Input) -> None:
        self._stream = stream
        self._stored = stored  # the same stream before it is decompressed
        self._origin = origin
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._origin._explaining():
            chunk = self._stream.read1(len(buffer))
        buffer[: len(chunk)] = chunk
        self._size += len(chunk)
        self._origin.check_expansion(self._size)
        positions = _POSITIONS.get()
        if positions is not None and self._origin.member is None:
            positions[self._origin.path] = self._stored.tell()
        return len(chunk)


class _StrictTarInfo(tarfile.TarInfo):
    """A tar header that raises an error if it is damaged or missing, which `tarfile` takes for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"not a whole tar archive ({error})") from None


def _tar_files(stream: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and content of each file in a stream of a tar, but for hidden ones. Refuse data after its end."""
    # Not closed: a member is read after this has been left, and the stream's owner closes the file.
    archive: Any = tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16, tarinfo=_StrictTarInfo)  # noqa: SIM115
    while entry := archive.next():
        archive.members.clear()  # a shard may have millions
        if entry.isfile() and not _is_hidden(entry.name):
            yield posixpath.normpath(entry.name), archive.extractfile(entry)
    while rest := archive.fileobj.read(_CHUNK):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("there is more after its end, as if two archives were joined")


def _zip_files(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Return the entries of a zip archive's files by name, but for hidden ones."""
    entries = (entry for entry in archive.infolist() if not (entry.is_dir() or _is_hidden(entry.filename)))
    return {posixpath.normpath(entry.filename): entry for entry in entries}


@lru_cache(maxsize=_OPEN_ARCHIVES)
def _opened_zip(path: Path, *_state: int) -> _Zip:
    """Return the open zip archive at `path`, and its entries. `_state` is only part of the cache's key."""
    archive = zipfile.ZipFile(path)
    return archive, _zip_files(archive)


@lru_cache(maxsize=_OPEN_ARCHIVES)
def _tar_as_zip(glob: str, path: Path, *_state: int) -> _Zip:
    """Return an open zip archive of a tar's files that match `glob`, and its entries.

    A tar can only be read from its start, so its matches are copied once, to a scratch file that has no name.
    """
    cache_folder().mkdir(parents=True, exist_ok=True)
    scratch = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115 (it lasts as long as the archive is cached)
    with zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as copy:
        for name, content in Input(path).tar_files():
            if fnmatchcase(name, glob) and name not in copy.NameToInfo:
                with copy.open(name, "w", force_zip64=True) as member:
                    shutil.copyfileobj(content, member, _CHUNK)
    archive = zipfile.ZipFile(scratch)
    return archive, _zip_files(archive)


def _zip_member(file: Input, archive: zipfile.ZipFile, entries: dict[str, zipfile.ZipInfo]) -> Any:
    """Open the member of a zip archive that `file` names, or refuse one that is missing, too large or encrypted."""
    if (entry := entries.get(file.member or "")) is None:
        raise _no_member(file)
    file.check_expansion(entry.file_size)
    try:
        return archive.open(entry)
    except RuntimeError:  # a password, or a method that Python lacks
        raise UserError(f"cannot read {file}: it is encrypted or oddly compressed. Unpack it first") from None


def _is_hidden(name: str) -> bool:
    """Return whether a file's name starts with a dot, as does the `._name` that macOS adds beside each file."""
    return posixpath.basename(name).startswith(".")


def _drain(stream: Any) -> None:
    """Read a stream to its end, which is where a compressed file's checksum is."""
    while stream.read(_CHUNK):
        pass


def _no_member(file: Input) -> UserError:
    """Return the error to raise when an archive lacks the member that `file` names."""
    names = list(Input(file.path).members())
    return UserError(f"{file.path} has no member {file.member}. It has {', '.join(names[:12]) or 'none'}")


def find_inputs(pattern: Path) -> list[Input]:
    """Return the files that a path or a glob names, in order of name. An archive counts as a folder."""
    return list(_matches(Path(pattern.anchor), pattern.relative_to(pattern.anchor).parts))


def members_matching(archive: Path, pattern: str) -> list[Input]:
    """Return the members of an archive that a name or a glob names, in order. Refuse a glob that matches none."""
    if not re.search(r"[*?[]", pattern):
        return [Input(archive, posixpath.normpath(pattern))]
    names = set(Input(archive).members())
    matching = [pattern] if pattern in names else sorted(name for name in names if fnmatchcase(name, pattern))
    if not matching:
        raise _no_member(Input(archive, pattern))
    return [Input(archive, name, pattern if len(matching) > _FEW_MATCHES else None) for name in matching]


def _matches(start: Path, parts: tuple[str, ...]) -> Iterator[Input]:
    """Yield the files under `start` that match the remaining `parts` of a pattern, looking into archives too."""
    if not parts:
        if not start.is_dir():
            yield Input(start)
    elif start.is_file():
        if Input(start).is_archive:
            yield from members_matching(start, "/".join(parts))
    elif (start / parts[0]).exists():  # a name that is there is never a pattern
        yield from _matches(start / parts[0], parts[1:])
    elif start.is_dir():
        pattern = parts[0] if parts[0] == "**" else re.sub(r"\*+", "*", parts[0])
        for path in sorted(start.glob(pattern)):
            if path == start or not _is_hidden(path.name):
                yield from _matches(path, parts[1:])
