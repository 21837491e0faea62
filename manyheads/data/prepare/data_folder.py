"""Making a data folder when it is not there, and checking it when it is."""

import hashlib
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from manyheads.config.former_defaults import former_values
from manyheads.config.loading import merged
from manyheads.config.policy import keys_with
from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.corpus import evaluation_corpora, training_corpora, validation_corpora
from manyheads.data.corpora.foreign import refuse_by_name
from manyheads.data.corpora.inputs import Input
from manyheads.data.manifest import MANIFEST_FILE, VALID_FILE, HeldOut, Manifest
from manyheads.data.prepare.building import build
from manyheads.data.prepare.report import REPORT_FILE
from manyheads.data.store import Store
from manyheads.data.tokenizers.base import TOKENIZER_FILE
from manyheads.errors import Damaged, UserError
from manyheads.files import atomic_folder, check_file, partial_folder, sync
from manyheads.lease import Lease
from manyheads.workers import ONE_WORKER, Workers

log = logging.getLogger(__name__)

_OF_FILES = ("data.train", "data.valid", "data.train files", "data.valid files")  # in a manifest's `made_from`


class PreparedOtherwise(UserError):
    """What to do about it depends on whether a run needs the data as it is."""


def prepare(
    data: DataSpec,
    folder: Path,
    tokenizer: Path | None = None,
    may_grow: bool = False,
    workers: Workers = ONE_WORKER,
) -> Manifest:
    """Make the data folder, or check the one that is there.

    `tokenizer` is used in place of learning one. If it `may_grow`, it gains the tags and the characters that it lacks.
    """
    workers.once(partial(fetch_prepared, data, folder))
    manifest = None
    if not workers.once((folder / MANIFEST_FILE).exists):
        workers.once(partial(check_inputs, data, folder))
        folder = folder.resolve()  # a link to an empty folder on another disk stays a link
        with workers.held_by_first(lease := _lease(folder)):
            if not workers.once((folder / MANIFEST_FILE).exists):
                with workers.held_by_first(atomic_folder(folder)):
                    given = _given(data, tokenizer, data.tags if may_grow else [])
                    made_from = workers.once(lambda: _made_from(data, tokenizer) | _models(data))
                    adds_characters = may_grow and data.add_characters
                    manifest = build(data, partial_folder(folder), given, adds_characters, made_from, workers)
                    workers.once(lease.check)
                log.info("%s has the details", folder / REPORT_FILE)
    manifest = manifest or workers.once(partial(check_prepared, data, folder, tokenizer))
    workers.once(partial(_move_to_store, data, folder, manifest))
    return manifest


def check_inputs(data: DataSpec, folder: Path) -> None:
    """The checks that take no time, ahead of a first `prepare`."""
    data.task.cls.check_can_prepare(data)
    for corpus in [*training_corpora(data), *validation_corpora(data), *evaluation_corpora(data).values()]:
        corpus.check_files_are_there()
        for file in corpus.entry.files:
            if isinstance(file, Path) and file.is_fifo():
                raise UserError(f"{corpus.key}: {file} is a pipe, and a corpus is read more than once")
            if isinstance(file, Path) and not getattr(corpus.entry, "format", None):
                refuse_by_name(Input(file))
    _check_is_empty(folder)


def check_prepared(data: DataSpec, folder: Path, tokenizer: Path | None = None) -> Manifest:
    """Refuse a data folder that is damaged, or was made from other text or settings."""
    manifest = Manifest.of(folder)
    # A setting that came after the data was prepared counts as having had its default.
    defaults = _settings(DataSpec(), learns_tokenizer="tokenizer" not in manifest.made_from) | {"task": manifest.task}
    recorded = merged(defaults, manifest.made_from)
    made_from = _made_from(data, tokenizer)
    if (
        manifest.added_characters
        and not data.add_characters
        and made_from.get("tokenizer") != manifest.tokenizer_sha256
    ):
        raise PreparedOtherwise(f"{data.store or folder} was prepared with a different data.add_characters")
    for key, value in made_from.items():
        is_new_key = key not in manifest.made_from and (key.endswith(" files") or _is_earlier_default(key, value))
        is_own_tokenizer = (key, value) == ("tokenizer", manifest.tokenizer_sha256)
        if not (is_new_key or is_own_tokenizer or _agrees(recorded.get(key), value, key in _OF_FILES)):
            key = key.removesuffix(" files")
            raise PreparedOtherwise(f"{data.store or folder} was prepared with a different {key}")
    try:
        check_file(folder / TOKENIZER_FILE, manifest.tokenizer_sha256)
        if data.valid:
            HeldOut.read(folder / VALID_FILE)
        for shard in manifest.shards:
            if not data.store or (folder / shard.name).exists():  # a store's blocks are checked as they are read
                check_file(folder / shard.name, shard.sha256, once=True)
    except Damaged as error:
        raise Damaged(f"{error}. Move {folder} aside, and prepare again from the same text") from None
    return manifest


def _is_earlier_default(key: str, value: Any) -> bool:
    """Return whether a key had this value in effect before it existed."""
    return any((key, value) == (f"{section}.{name}", former) for section, name, former in former_values())


def _agrees(recorded: Any, found: Any, is_of_files: bool) -> bool:
    """Among the fingerprints of files, None stands for those that are not there, and agrees with any."""
    if is_of_files and isinstance(recorded, list) and isinstance(found, list) and len(recorded) == len(found):
        return all(now is None or _agrees(then, now, True) for then, now in zip(recorded, found, strict=True))
    return recorded == found


def _given(data: DataSpec, tokenizer: Path | None, new_tags: Sequence[str] = ()) -> bytes | None:
    kind = data.vocab_type.cls
    return kind.with_tags(kind.adopt(tokenizer), new_tags) if tokenizer else None


def _settings(data: DataSpec, learns_tokenizer: bool) -> dict[str, Any]:
    names = keys_with(DataSpec, affects_data=True)
    if learns_tokenizer:
        names |= keys_with(DataSpec, affects_vocabulary=True)
    settings = data.model_dump(mode="json", include=names)
    (settings["clean"].get("score") or {}).pop("by", None)  # it may move
    return {"task": data.task.model_dump(mode="json")} | {f"data.{name}": value for name, value in settings.items()}


def _made_from(data: DataSpec, tokenizer: Path | None) -> dict[str, Any]:
    made_from = _settings(data, learns_tokenizer=tokenizer is None)
    if given := _given(data, tokenizer):
        made_from["tokenizer"] = hashlib.sha256(given).hexdigest()
    for key, corpora in {"data.train": training_corpora(data), "data.valid": validation_corpora(data)}.items():
        made_from[f"{key} setting"] = [corpus.settings for corpus in corpora]
        # Prepared data may travel without its text.
        if absent := [path for corpus in corpora for path in corpus.missing_files()]:
            log.info("%s: there is no file %s, so the prepared data stands for it", key, absent[0])
        made_from[key] = [None if corpus.missing_files() else corpus.fingerprint() for corpus in corpora]
        made_from[f"{key} files"] = [corpus.file_fingerprints() for corpus in corpora]
    return made_from | ({"data.valid": data.valid} if isinstance(data.valid, int) else {})


def _models(data: DataSpec) -> dict[str, Any]:
    """Return the fingerprint of each model that has translated or scored a corpus."""
    models = {corpus.key: corpus.fingerprint_of_model() for corpus in training_corpora(data) if corpus.model}
    return {"models": models} if models else {}


def _check_is_empty(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} holds files but no {MANIFEST_FILE}. Empty it, or set data.dir to another folder")


def _lease(folder: Path) -> Lease:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return Lease(folder.with_name(f".{folder.name}.lease"), wait=True)


def _stored_manifest(store: Store) -> bytes | None:
    try:
        return store.read(MANIFEST_FILE)
    except FileNotFoundError:
        return None


def fetch_prepared(data: DataSpec, folder: Path) -> None:
    """If only `data.store` has the data, copy all but its shards to the folder."""
    if not data.store or (folder / MANIFEST_FILE).exists():
        return
    store, folder = Store(data.store), folder.resolve()
    with _lease(folder):
        if (folder / MANIFEST_FILE).exists() or not (manifest := _stored_manifest(store)):
            return
        _check_is_empty(folder)
        with atomic_folder(folder) as copy:
            (copy / MANIFEST_FILE).write_bytes(manifest)
            has_valid = Manifest.of(copy).made_from["data.valid"]
            for name in (TOKENIZER_FILE, REPORT_FILE, VALID_FILE) if has_valid else (TOKENIZER_FILE, REPORT_FILE):
                (copy / name).write_bytes(store.read(name))
            for path in copy.iterdir():
                sync(path)


def _move_to_store(data: DataSpec, folder: Path, manifest: Manifest) -> None:
    """The manifest goes last, as it vouches for the rest. The shards here go only once it is there."""
    if not data.store:
        return
    store, shards = Store(data.store), [folder / shard.name for shard in manifest.shards]
    with _lease(folder.resolve()):
        if (stored := _stored_manifest(store)) is None:
            if not all(path.exists() for path in shards):
                raise UserError(f"the shards are neither in {folder} nor in {data.store}. Is data.store right?")
            log.info("Uploading %d shards to %s", len(shards), data.store)
            for path in [
                *shards,
                *(folder / name for name in (TOKENIZER_FILE, REPORT_FILE, VALID_FILE, MANIFEST_FILE)),
            ]:
                if path.exists():
                    store.upload(path)
        elif stored != (folder / MANIFEST_FILE).read_bytes():
            raise UserError(f"{data.store} holds other prepared data than {folder}: choose another data.store")
        for path in shards:
            path.unlink(missing_ok=True)
