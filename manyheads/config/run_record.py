"""A run's own config.yaml. It has every key but no secret, and serves wherever its folder is moved or copied."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from manyheads.config.schema import Config
from manyheads.config.section import is_address
from manyheads.config.walking import Slot, with_texts
from manyheads.errors import Damaged
from manyheads.files import Record, is_same_file, write_text
from manyheads.wording import HIDDEN, without_secrets

CONFIG_FILE = "config.yaml"
SECRETS_FILE = "secrets.json"
_HEADER = "# The resolved config of this run, written by manyheads.\n"
_CHECKSUM = "# Checksum: "
_SIGNS_OF_A_RUN = ("checkpoints/step-*", "model/model.json", "data/manifest.json", "slurm/jobs.json", "metrics.jsonl")
_SECRET_NAME = re.compile(r"(?i)(key|token|secret|passw(or)?d|passphrase|pwd|credentials?|auth(orization)?)$")


class _Secrets(Record):
    """The values that a run's config.yaml hides."""

    values: dict[str, str]  # by dotted key


def is_record(path: Path) -> bool:
    """Return whether manyheads wrote this file as a run's config."""
    if path.name != CONFIG_FILE or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER.encode()


def public_values(config: Config) -> dict[str, Any]:
    """Return the config's values as anyone may see them."""
    return with_texts(config.model_dump(mode="json"), _hidden)


def dump_config(config: Config) -> str:
    """Return the text of a run's config.yaml: its header, its checksum and its values without secrets."""
    text = yaml.safe_dump(public_values(config), sort_keys=False, allow_unicode=True)
    return f"{_HEADER}{_CHECKSUM}{hashlib.sha256(text.encode()).hexdigest()}\n{text}"


def write_record(config: Config, folder: Path, name: str = CONFIG_FILE) -> None:
    """Write the config into a run's folder. Its secrets go to a file there that only their owner can read."""
    secrets: dict[str, str] = {}

    def note(slot: Slot, text: str) -> str:
        if _hidden(slot, text) != text:
            secrets[slot.key] = text
        return text

    with_texts(config.model_dump(mode="json"), note)
    if secrets:
        _Secrets(values=_read_secrets(folder) | secrets).write(folder / SECRETS_FILE, is_private=True)
    write_text(folder / name, dump_config(config))


def as_it_stands(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the values of the record at `path` with their secrets, for the place where its run is now.

    A record that was copied without its run is an ordinary config, which may be edited.
    """
    folder = path.parent.absolute()
    recorded = Path(str(values.get("run_dir")))
    is_in_place = is_same_file(recorded, folder)
    if not (is_in_place or any(next(folder.glob(sign), None) for sign in _SIGNS_OF_A_RUN)):
        return values
    _check_is_whole(path)
    secrets = _read_secrets(folder)

    def restored(slot: Slot, text: str) -> str:
        if slot.key in secrets and _hidden(slot, secrets[slot.key]) == text:
            return secrets[slot.key]
        is_path = slot.policy.is_path and not is_address(text)
        return str(_followed(Path(text), recorded, folder)) if is_path and not is_in_place else text

    return with_texts(values, restored)


def _check_is_whole(path: Path) -> None:
    """Refuse a record whose checksum does not match. One without a checksum passes."""
    _, second_line, text = [*path.read_bytes().split(b"\n", 2), b"", b""][:3]
    if not second_line.startswith(_CHECKSUM.encode()):
        return
    if second_line.removeprefix(_CHECKSUM.encode()) != hashlib.sha256(text).hexdigest().encode():
        raise Damaged(
            f"{path} is damaged or was edited: its checksum does not match. To change a run, give key=value. "
            "If the file is right as it stands, remove its second line"
        )


def _read_secrets(folder: Path) -> dict[str, str]:
    """Return a run's secrets by dotted key. Another user, who may read the run but not those, gets none."""
    with suppress(PermissionError):
        if (folder / SECRETS_FILE).exists():
            return _Secrets.read(folder / SECRETS_FILE).values
    return {}


def _hidden(slot: Slot, text: str) -> str:
    """Return the text as anyone may see it: an address without its credentials, and a token not at all."""
    if not slot.policy.is_secret:  # the setting of a user's class has no policy, and may be an address too
        return without_secrets(text) if is_address(text) else text
    return HIDDEN if _SECRET_NAME.search(slot.key) else without_secrets(text)


def _followed(path: Path, old: Path, new: Path) -> Path:
    """Return where a path is now that its run has gone from `old` to `new`.

    What was inside the run has gone along. So has anything else that is found only at its place relative to the run.
    """
    if path.is_relative_to(old) and ".." not in path.relative_to(old).parts:
        return new / path.relative_to(old)
    moved = Path(os.path.normpath(new / os.path.relpath(path, old)))
    return moved if _is_there(moved) and not _is_there(path) else path


def _is_there(path: Path) -> bool:
    """Return whether a path names anything. It may be a pattern, or lead into an archive."""
    with suppress(OSError, ValueError):
        if path.exists() or any(parent.is_file() for parent in path.parents):
            return True
        return bool(next(Path(path.anchor).glob(str(path.relative_to(path.anchor))), None))
    return False
