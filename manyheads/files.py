"""Files and folders that appear whole or not at all, and JSON records that show damage."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from manyheads.errors import Damaged, UserError, unwinding_on_term

QUICK_TO_READ_BYTES = 8 << 20


def digest_of_file(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "manyheads"
    return Path(os.environ.get("MANYHEADS_CACHE") or default).expanduser()


def remembered_digest(path: Path, algorithm: str) -> str:
    """A large file is read once, and not at each start of a run, for as long as it is neither changed nor replaced."""
    if (state := path.stat()).st_size < QUICK_TO_READ_BYTES:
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
    return digest_of_file(path, algorithm)


def sha256_of_file(path: Path) -> str:
    return digest_of_file(path, "sha256")


def sha256_of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def check_file(path: Path, sha256: str, once: bool = False) -> None:
    """`once` is for a file that is checked again as it is used, since it does not see a disk's own faults."""
    if not path.is_file():
        raise Damaged(f"{path} is missing")
    if (remembered_digest if once else digest_of_file)(path, "sha256") != sha256:
        raise Damaged(f"{path} is damaged or was changed: its SHA-256 is not the recorded one")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def naming(path: object) -> Iterator[None]:
    """The system names no file when a write to an open one fails, as on a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with naming(path), unwinding_on_term():
            yield scratch
            sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def partial_folder(folder: Path) -> Path:
    """Where `folder` is written before it is whole."""
    return folder.with_name(f".{folder.name}.partial")


def publish_folder(folder: Path) -> None:
    """Rename the partial folder to `folder`, in place of an earlier one."""
    sync(partial_folder(folder))
    remove_folder(folder)
    partial_folder(folder).rename(folder)
    sync(folder.parent)


def remove_folder(folder: Path) -> None:
    """Remove by way of another name, so that a half-removed folder is never taken for a whole one."""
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
    partial.mkdir(parents=True)
    try:
        with naming(folder), unwinding_on_term():
            yield partial
            publish_folder(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """As `atomic_folder`, for a place that the user chose: what is there already is never replaced."""
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is there already: remove it, or choose another --output")
    with atomic_folder(folder) as partial:
        yield partial
        for path in partial.iterdir():
            sync(path)


class Record(BaseModel, ser_json_inf_nan="constants"):
    """A JSON file with a format version and a checksum of its own content."""

    FORMAT: ClassVar[int] = 1

    def write(self, path: Path) -> None:
        content = {"format": self.FORMAT, **self.model_dump(mode="json")}
        write_text(path, json.dumps({**content, "checksum": sha256_of_json(content)}, indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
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
