"""Files and folders that appear whole or not at all, and JSON records that show damage."""

import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from manyheads.errors import Damaged, UserError, unwinding_on_term

QUICK_TO_READ_BYTES = 8 << 20
_OWNERS_FILE_ACCESS = 0o600
_OWNERS_FOLDER_ACCESS = 0o700


def digest_of_file(path: Path, algorithm: str) -> str:
    """Read a file, and return its hexadecimal digest by one of hashlib's algorithms."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def cache_folder() -> Path:
    """Return the folder of manyheads' cache: `MANYHEADS_CACHE`, or else one in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "manyheads"
    return Path(os.environ.get("MANYHEADS_CACHE") or default).expanduser()


def remembered_digest(path: Path, algorithm: str) -> str:
    """Return a file's digest, without reading it again for as long as it is neither changed nor replaced.

    A large file's digest is noted in the cache folder, so it is not read at each start of a run. A small file's is
    remembered only by this process.
    """
    state = path.stat()
    if state.st_size < QUICK_TO_READ_BYTES:
        return _digest_as_of(path, algorithm, state.st_ctime_ns, state.st_size)
    note = cache_folder() / "digests" / f"{algorithm}-{state.st_ino}-{state.st_size}-{state.st_ctime_ns}"
    with suppress(OSError):
        return note.read_text()
    digest = _digest_as_of(path, algorithm, state.st_ctime_ns, state.st_size)
    with suppress(OSError):  # the cache may be read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        write_text(note, digest)
    return digest


@cache
def _digest_as_of(path: Path, algorithm: str, *_state: int) -> str:
    """Return a file's digest, which this process computes once for each `_state` of the file."""
    return digest_of_file(path, algorithm)


def sha256_of_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file's content."""
    return digest_of_file(path, "sha256")


def sha256_of_json(value: Any) -> str:
    """Return the hexadecimal SHA-256 of a value written as JSON, with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def check_file(path: Path, sha256: str, once: bool = False) -> None:
    """Raise `Damaged` if the file is missing, or does not have this SHA-256.

    With `once`, a remembered digest serves. That is for a file that is checked again as it is used, since it does not
    see a disk's own faults.
    """
    if not path.is_file():
        raise Damaged(f"{path} is missing")
    digest = remembered_digest(path, "sha256") if once else digest_of_file(path, "sha256")
    if digest != sha256:
        raise Damaged(f"{path} is damaged or was changed: its SHA-256 is not the recorded one")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def naming(path: object, in_place_of: Path | None = None) -> Iterator[None]:
    """Have an `OSError` from the block name `path`, if it names no file or names `in_place_of`.

    The system names no file when a write to an open one fails, as on a full disk. Nor is a scratch name of use.
    """
    try:
        yield
    except OSError as error:
        if error.errno and (not error.filename or error.filename == str(in_place_of)):
            error.filename = str(path)
        raise


def give_access_of(old: Path, new: Path) -> None:
    """Give `new` the permissions and the group of what it is to replace, so that a private file stays private."""
    with suppress(FileNotFoundError):
        state = old.stat()
        with suppress(PermissionError):  # some file systems have neither, and only a member may give a group
            owners_access = _OWNERS_FOLDER_ACCESS if old.is_dir() else _OWNERS_FILE_ACCESS
            new.chmod(stat.S_IMODE(state.st_mode) | owners_access)
            os.chown(new, -1, state.st_gid)


@contextmanager
def atomic_file(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Yield an empty scratch file that replaces `path` if the block succeeds. Only its owner may read a private one."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with naming(path, in_place_of=scratch), unwinding_on_term():
            scratch.touch(0o600 if is_private or path.exists() else 0o666)
            if not is_private:
                give_access_of(path, scratch)
            yield scratch
            sync(scratch)
        scratch.replace(path)
    finally:
        with suppress(OSError):  # a read-only disk refuses even if there is no such file
            scratch.unlink()


def write_text(path: Path, text: str, is_private: bool = False) -> None:
    """Replace a file with this text in UTF-8, whole or not at all. Only its owner may read a private one."""
    with atomic_file(path, is_private) as scratch:
        scratch.write_text(text, encoding="utf-8")


def partial_folder(folder: Path) -> Path:
    """Return the hidden path where `folder` is written before it is whole."""
    return folder.with_name(f".{folder.name}.partial")


def publish_folder(folder: Path) -> None:
    """Rename the partial folder to `folder`, in place of an earlier one."""
    sync(partial_folder(folder))
    remove_folder(folder)
    partial_folder(folder).rename(folder)
    sync(folder.parent)


def remove_folder(folder: Path) -> None:
    """Remove a folder, if it is there.

    It is renamed first, so that a half-removed folder is never taken for a whole one.
    """
    trash = folder.with_name(f".{folder.name}.trash")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        folder.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder` if the block succeeds."""
    partial = partial_folder(folder)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with naming(folder, in_place_of=partial), unwinding_on_term():
            partial.mkdir(parents=True)
            give_access_of(folder, partial)
            yield partial
            publish_folder(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder` if the block succeeds. Refuse a `folder` that holds anything.

    It is for a place that the user chose: unlike `atomic_folder`, it never replaces what is there already.
    """
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is there already: remove it, or choose another --output")
    with atomic_folder(folder) as partial:
        yield partial
        for path in partial.iterdir():
            sync(path)


def set_aside(path: Path) -> Path:
    """Rename a damaged file or folder and return its new path. What looks like damage may be a user's own edit."""
    return path.rename(f"{path}-{uuid.uuid4().hex[:4]}.damaged")


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` a hard link to a file that never changes, or else a copy. A folder's files are each treated so."""
    if source.is_dir() and not source.is_symlink():
        target.mkdir(parents=True)
        for path in source.iterdir():
            link_or_copy(path, target / path.name)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # it is on another disk, or another user's
        copy_file(source, target)


def copy_file(source: Path, target: Path) -> None:
    """Copy a file's content, and wait until it is on the disk."""
    with source.open("rb") as reader, naming(target), target.open("wb") as writer:
        shutil.copyfileobj(reader, writer)
    sync(target)


def is_same_file(one: Path, other: Path) -> bool:
    """Return whether both paths lead to one file or folder that exists."""
    with suppress(OSError):
        return one.samefile(other)
    return False


def is_copy_of(original: str, folder: Path) -> bool:
    """Return whether `original`, where a record in `folder` was written, is another folder that is still there.

    A moved folder is no copy.
    """
    return bool(original) and os.path.exists(original) and not is_same_file(Path(original), folder)  # noqa: PTH110


class Record(BaseModel, ser_json_inf_nan="constants"):
    """A JSON file with a format version and a checksum of its own content."""

    FORMAT: ClassVar[int] = 1

    def write(self, path: Path, is_private: bool = False) -> None:
        """Write the record to `path`, whole or not at all. Only its owner may read a private one."""
        content = {"format": self.FORMAT, **self.model_dump(mode="json")}
        with_checksum = {**content, "checksum": sha256_of_json(content)}
        write_text(path, json.dumps(with_checksum, indent=1) + "\n", is_private)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the record at `path`.

        Raise `Damaged` if it is missing or was changed, and `UserError` if it is from a newer manyheads.
        """
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise Damaged(f"{path} is missing") from None
        except (ValueError, RecursionError) as error:
            raise Damaged(f"{path} is damaged: {error}") from None
        if not isinstance(content, dict) or content.pop("checksum", None) != sha256_of_json(content):
            raise Damaged(f"{path} is damaged or was edited: its checksum does not match")
        if content["format"] > cls.FORMAT:
            raise UserError(f"{path} has format {content['format']}, from a newer manyheads: upgrade to read it")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"{path} holds {key}, which this version of manyheads cannot read: upgrade") from None
