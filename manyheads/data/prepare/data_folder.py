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
    """The error that a data folder was made from other text or settings.

    What to do about it depends on whether a run needs the data as it is.
    """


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
        lease = _lease(folder)
        with workers.held_by_first(lease):
            if not workers.once((folder / MANIFEST_FILE).exists):
                with workers.held_by_first(atomic_folder(folder)):
                    adopted = _adopted_tokenizer(data, tokenizer, data.tags if may_grow else [])
                    made_from = workers.once(lambda: _made_from(data, tokenizer) | _models(data))
                    adds_characters = may_grow and data.add_characters
                    manifest = build(data, partial_folder(folder), adopted, adds_characters, made_from, workers)
                    workers.once(lease.check)
                log.info("%s has the details", folder / REPORT_FILE)
    manifest = manifest or workers.once(partial(check_prepared, data, folder, tokenizer))
    workers.once(partial(_move_to_store, data, folder, manifest))
    return manifest


def check_inputs(data: DataSpec, folder: Path) -> None:
    """Refuse missing or unreadable kinds of corpus files, and a folder that is not empty.

    These are the checks that take no time, ahead of a first `prepare`.
    """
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
    _check_made_from(data, folder, tokenizer, manifest)
    _check_files(data, folder, manifest)
    return manifest


def _check_made_from(data: DataSpec, folder: Path, tokenizer: Path | None, manifest: Manifest) -> None:
    """Raise `PreparedOtherwise` if the manifest records other text, settings or tokenizer than these."""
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


def _check_files(data: DataSpec, folder: Path, manifest: Manifest) -> None:
    """Raise `Damaged` if the folder's tokenizer, validation set or shards are missing or have changed."""
    try:
        check_file(folder / TOKENIZER_FILE, manifest.tokenizer_sha256)
        if data.valid:
            HeldOut.read(folder / VALID_FILE)
        for shard in manifest.shards:
            if not data.store or (folder / shard.name).exists():  # a store's blocks are checked as they are read
                check_file(folder / shard.name, shard.sha256, once=True)
    except Damaged as error:
        raise Damaged(f"{error}. Move {folder} aside, and prepare again from the same text") from None


def _is_earlier_default(key: str, value: Any) -> bool:
    """Return whether a key had this value in effect before it existed."""
    return any((key, value) == (f"{section}.{name}", former) for section, name, former in former_values())


def _agrees(recorded: Any, current: Any, is_of_files: bool) -> bool:
    """Return whether a value that a manifest has recorded agrees with the current one.

    Among the fingerprints of files, None stands for those that are not there, and agrees with any.
    """
    if is_of_files and isinstance(recorded, list) and isinstance(current, list) and len(recorded) == len(current):
        return all(now is None or _agrees(then, now, True) for then, now in zip(recorded, current, strict=True))
    return recorded == current


def _adopted_tokenizer(data: DataSpec, tokenizer: Path | None, new_tags: Sequence[str] = ()) -> bytes | None:
    """Return a given tokenizer as a data folder stores it, with pieces for `new_tags`, or None if none is given."""
    tokenizer_class = data.vocab_type.cls
    return tokenizer_class.with_tags(tokenizer_class.adopt(tokenizer), new_tags) if tokenizer else None


def _settings(data: DataSpec, learns_tokenizer: bool) -> dict[str, Any]:
    """Return, by config key, the settings that affect the prepared data."""
    names = keys_with(DataSpec, affects_data=True)
    if learns_tokenizer:
        names |= keys_with(DataSpec, affects_vocabulary=True)
    settings = data.model_dump(mode="json", include=names)
    if score := settings["clean"].get("score"):
        score.pop("by", None)  # it may move
    of_other_sections = {
        "task": data.task.model_dump(mode="json"),
        "train.loss": data.learns_from if data.has_preferences else None,
        "model.encoder_layers": 0 if data.prompt and data.is_for_a_decoder_alone else None,
    }
    return of_other_sections | {f"data.{name}": value for name, value in settings.items()}


def _made_from(data: DataSpec, tokenizer: Path | None) -> dict[str, Any]:
    """Return what a manifest records of the data's origin: the settings, and fingerprints of tokenizer and corpora."""
    made_from = _settings(data, learns_tokenizer=tokenizer is None)
    if adopted := _adopted_tokenizer(data, tokenizer):
        made_from["tokenizer"] = hashlib.sha256(adopted).hexdigest()
    for key, corpora in {"data.train": training_corpora(data), "data.valid": validation_corpora(data)}.items():
        made_from[f"{key} setting"] = [corpus.settings for corpus in corpora]
        # Prepared data may travel without its text.
        if absent := [path for corpus in corpora for path in corpus.missing_files()]:
            log.info("%s: there is no file %s, so the prepared data stands for it", key, absent[0])
        made_from[key] = [None if corpus.missing_files() else corpus.fingerprint() for corpus in corpora]
        made_from[f"{key} files"] = [corpus.file_fingerprints() for corpus in corpora]
    if isinstance(data.valid, int):
        made_from["data.valid"] = data.valid
    return made_from


def _models(data: DataSpec) -> dict[str, Any]:
    """Return the fingerprint of each model that has worked on a corpus."""
    models = {
        corpus.key_of(work): corpus.file_of(work).checked()["model"]
        for corpus in training_corpora(data)
        for work in corpus.models
    }
    return {"models": models} if models else {}


def _check_is_empty(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} holds files but no {MANIFEST_FILE}. Empty it, or set data.dir to another folder")


def _lease(folder: Path) -> Lease:
    """Return the lease that lets one process at a time change the folder. Its parent is made if need be."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    return Lease(folder.with_name(f".{folder.name}.lease"), wait=True)


def _stored_manifest(store: Store) -> bytes | None:
    """Return the bytes of the store's manifest, or None if it has none."""
    try:
        return store.read(MANIFEST_FILE)
    except FileNotFoundError:
        return None


def fetch_prepared(data: DataSpec, folder: Path) -> None:
    """If only `data.store` has the data, copy all but its shards to the folder."""
    if not data.store or (folder / MANIFEST_FILE).exists():
        return
    store = Store(data.store)
    folder = folder.resolve()
    with _lease(folder):
        if (folder / MANIFEST_FILE).exists():
            return
        manifest = _stored_manifest(store)
        if not manifest:
            return
        _check_is_empty(folder)
        with atomic_folder(folder) as copy:
            (copy / MANIFEST_FILE).write_bytes(manifest)
            names = [TOKENIZER_FILE, REPORT_FILE]
            if Manifest.of(copy).made_from["data.valid"]:
                names.append(VALID_FILE)
            for name in names:
                (copy / name).write_bytes(store.read(name))
            for path in copy.iterdir():
                sync(path)


def _move_to_store(data: DataSpec, folder: Path, manifest: Manifest) -> None:
    """Upload the folder to `data.store`, if that is set and lacks it, and delete the local shards.

    The manifest goes last, as it vouches for the rest. The shards here go only once it is there.
    """
    if not data.store:
        return
    store = Store(data.store)
    shards = [folder / shard.name for shard in manifest.shards]
    with _lease(folder.resolve()):
        if (stored := _stored_manifest(store)) is None:
            if not all(path.exists() for path in shards):
                raise UserError(f"the shards are neither in {folder} nor in {data.store}. Is data.store right?")
            log.info("Uploading %d shards to %s", len(shards), data.store)
            small_files = [folder / name for name in (TOKENIZER_FILE, REPORT_FILE, VALID_FILE, MANIFEST_FILE)]
            for path in [*shards, *small_files]:
                if path.exists():
                    store.upload(path)
        elif stored != (folder / MANIFEST_FILE).read_bytes():
            raise UserError(f"{data.store} holds other prepared data than {folder}: choose another data.store")
        for path in shards:
            path.unlink(missing_ok=True)
