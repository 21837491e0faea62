"""Text to a data folder: a tokenizer, shuffled shards, the validation set and a manifest."""

import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from manyheads.config.schema import Corpus, DataConfig
from manyheads.data.corpus import Pair, fingerprint, local_files, missing_files, read_held_out, read_pairs
from manyheads.data.examples import Examples
from manyheads.data.manifest import MANIFEST_FILE, VALID_FILE, Manifest, ValidationSet
from manyheads.data.shuffle import ShuffledPairs
from manyheads.data.tokenizer import TOKENIZER_FILE, Tokenizer, learn_tokenizer
from manyheads.errors import Damaged, UserError
from manyheads.files import atomic_folder, check_file, sha256_of_file, sync
from manyheads.lease import Lease

log = logging.getLogger(__name__)

_TOKENIZER_SAMPLE_PAIRS = 500_000
_TEXT_BYTES_PER_FILE_BYTE = 3  # as if every file were gzip


def prepare(data: DataConfig, folder: Path, tokenizer: Path | None = None) -> Manifest:
    """Make the data folder, or check the one that is there. `tokenizer` is used in place of learning one."""
    if not (folder / MANIFEST_FILE).exists():
        check_inputs(data, folder)
        folder = folder.resolve()  # a link to an empty folder on another disk stays a link
        folder.parent.mkdir(parents=True, exist_ok=True)
        with Lease(folder.with_name(f".{folder.name}.lease"), wait=True):
            if not (folder / MANIFEST_FILE).exists():
                with atomic_folder(folder) as partial:
                    return _build(data, partial, tokenizer)
    return check_prepared(data, folder, tokenizer)


def check_inputs(data: DataConfig, folder: Path) -> None:
    """The checks that take no time, ahead of a first `prepare`."""
    for name in ("train", "source_lang", "target_lang"):
        if not getattr(data, name):
            raise UserError(f"data.{name} is not set. A config needs data.source_lang, target_lang and train")
    for key, corpus in _corpora(data).items():
        for path in missing_files(corpus):
            raise UserError(f"{key}: there is no file {path}")
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} holds files but no {MANIFEST_FILE}. Empty it, or set data.dir to another folder")


def check_test_sets(data: DataConfig) -> None:
    """Read them through, so that a fault in one does not wait for the end of training."""
    for name, corpus in data.test.items():
        read_held_out(corpus, f"data.test.{name}")


def check_prepared(data: DataConfig, folder: Path, tokenizer: Path | None = None) -> Manifest:
    """Refuse a data folder that is damaged, or was made from other text or settings."""
    manifest = Manifest.of(folder)
    wanted = _made_from(data, tokenizer) | ({"tokenizer": sha256_of_file(tokenizer)} if tokenizer else {})
    for key, value in wanted.items():
        if (manifest.made_from | {"tokenizer": manifest.tokenizer_sha256}).get(key) != value:
            raise UserError(
                f"{folder} was prepared with a different {key}. "
                "For a new run choose another run_dir and data.dir, or remove that folder if no run needs it"
            )
    try:
        check_file(folder / TOKENIZER_FILE, manifest.tokenizer_sha256)
        if data.valid:
            ValidationSet.read(folder / VALID_FILE)
        for shard in manifest.shards:
            check_file(folder / shard.name, shard.sha256)
    except Damaged as error:
        raise Damaged(f"{error}. Remove {folder} and prepare again: the same text gives the same bytes") from None
    return manifest


def _corpora(data: DataConfig) -> dict[str, Corpus]:
    return {
        **{f"data.train.{index}": corpus for index, corpus in enumerate(data.train)},
        **({"data.valid": data.valid} if data.valid else {}),
        **{f"data.test.{name}": corpus for name, corpus in data.test.items()},
    }


def _made_from(data: DataConfig, tokenizer: Path | None) -> dict[str, Any]:
    names = ["source_lang", "target_lang", "max_length", "seed"] + ([] if tokenizer else ["vocab_size", "vocab_type"])
    made_from = {f"data.{name}": getattr(data, name) for name in names}
    for key, corpora in {"data.train": data.train, "data.valid": [data.valid] if data.valid else []}.items():
        # Prepared data may travel without its text.
        if absent := [path for corpus in corpora for path in missing_files(corpus)]:
            log.warning("%s: there is no file %s, so the prepared data is taken to match it", key, absent[0])
        else:
            made_from[key] = [fingerprint(corpus) for corpus in corpora]
    return made_from


def _build(data: DataConfig, folder: Path, given_tokenizer: Path | None) -> Manifest:
    from manyheads.data.shards import BLOCK_EXAMPLES, write_shards  # WebDataset brings in torch: seconds

    check_test_sets(data)
    if data.valid:
        ValidationSet(pairs=read_held_out(data.valid, "data.valid")).write(folder / VALID_FILE)
    totals: Counter[str] = Counter()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        size = sum(path.stat().st_size for corpus in data.train for path in local_files(corpus))
        text = _progress(chain.from_iterable(map(read_pairs, data.train)), "Reading")
        pairs = ShuffledPairs(text, Path(scratch), data.seed, size * _TEXT_BYTES_PER_FILE_BYTE)
        if not any(source and target for source, target in pairs):
            raise UserError("data.train has no pair with text on both sides")
        if given_tokenizer:
            shutil.copyfile(given_tokenizer, folder / TOKENIZER_FILE)
        else:
            log.info("Learning %d pieces from %d pairs", data.vocab_size, min(len(pairs), _TOKENIZER_SAMPLE_PAIRS))
            sample = chain.from_iterable(islice(pairs, _TOKENIZER_SAMPLE_PAIRS))
            (folder / TOKENIZER_FILE).write_bytes(learn_tokenizer(sample, data.vocab_size, data.vocab_type))
        sync(folder / TOKENIZER_FILE)
        tokenizer = Tokenizer(folder / TOKENIZER_FILE)
        blocks = _encode(_progress(pairs, "Encoding"), tokenizer, data.max_length, BLOCK_EXAMPLES, totals)
        shards = write_shards(blocks, folder, len(tokenizer))
    if not shards:
        raise UserError(f"every pair of data.train is longer than data.max_length={data.max_length} tokens")
    manifest = Manifest(
        made_from=_made_from(data, given_tokenizer),
        vocab_size=len(tokenizer),
        tokenizer_sha256=sha256_of_file(folder / TOKENIZER_FILE),
        examples=totals["examples"],
        source_tokens=totals["source_tokens"],
        target_tokens=totals["target_tokens"],
        longest=totals["longest"],
        dropped={reason: totals[reason] for reason in ("empty", "too_long")},
        shards=shards,
    )
    manifest.write(folder / MANIFEST_FILE)
    log.info(
        "Prepared %(examples)d pairs with %(target_tokens)d target tokens; "
        "left out %(empty)d with an empty side and %(too_long)d over data.max_length",
        totals,
    )
    return manifest


def _encode(
    pairs: Iterator[Pair], tokenizer: Tokenizer, max_length: int, block_size: int, totals: Counter[str]
) -> Iterator[Examples]:
    while chunk := list(islice(pairs, block_size)):
        sources, targets = (tokenizer.encode(side) for side in zip(*chunk, strict=True))
        block = Examples.from_ids(sources, targets)
        empty = block.lengths.min(axis=1) == 1
        too_long = ~empty & (block.lengths.max(axis=1) > max_length)
        block = block.take((~empty & ~too_long).nonzero()[0])
        totals.update(empty=int(empty.sum()), too_long=int(too_long.sum()), examples=len(block))
        if len(block):
            totals.update(source_tokens=len(block.source.tokens), target_tokens=len(block.target.tokens))
            totals["longest"] = max(totals["longest"], int(block.lengths.max()))
            yield block


def _progress(pairs: Iterable[Pair], label: str) -> Iterator[Pair]:
    return iter(tqdm(pairs, label, unit=" pairs", unit_scale=True, leave=False, disable=None))
