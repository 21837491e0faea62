"""WebDataset shards whose samples are blocks of examples, each of which can be read and checked alone."""

import io
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from webdataset import TarWriter
from webdataset.tariterators import tar_file_iterator

from manyheads.data.examples import Examples, Sentences
from manyheads.data.manifest import Block, Shard, packed
from manyheads.data.store import Store
from manyheads.errors import Damaged, UserError
from manyheads.files import remembered_digest, sync

BLOCK_EXAMPLES = 1000
SHARD_BLOCKS = 500
_END_OF_TAR = bytes(1024)


class SetAside(NamedTuple):
    """A block that waits in a scratch file until its shard is known."""

    chunk: int  # blocks go in the order of these
    corpus: int
    file: Path
    offset: int
    names: tuple[str, ...]  # of its arrays, in the order that they lie there


def set_aside(blocks: Iterable[tuple[int, int, Examples]], path: Path, id_count: int) -> list[SetAside]:
    """Write blocks to the scratch file `path`, and return where each lies.

    Each block comes with its chunk and its corpus. Tokens, labels and places are all below `id_count`.
    """
    token_type = np.min_scalar_type(id_count - 1)
    places = []
    with path.open("wb") as file:
        for chunk, corpus, block in blocks:
            arrays = _as_stored(block, token_type)
            places.append(SetAside(chunk, corpus, path, file.tell(), tuple(arrays)))
            for values in arrays.values():
                np.save(file, values, allow_pickle=False)
    return places


def _as_stored(block: Examples, token_type: np.dtype) -> dict[str, np.ndarray]:
    """Return the members of a block's sample. `lengths` has a column for each array, the further ones by name."""
    arrays = block.arrays
    for name in block.further:
        if name == "lengths" or not re.fullmatch(r"[\w -]+", name):
            raise UserError(f"an example's array cannot be named {name!r}: use letters, digits, spaces, - and _")
    names = ["source", "target", *sorted(block.further)]
    stored = {"lengths": np.stack([arrays[name].lengths for name in names], axis=1).astype(np.uint32)}
    stored |= {name: arrays[name].tokens.astype(token_type) for name in ("source", "target")}
    return stored | {name: array.tokens for name, array in block.further.items()}


def write_shards(blocks: Sequence[SetAside], folder: Path, writer: int = 0, writers: int = 1) -> list[Shard]:
    """Write this writer's shards of the blocks into `folder`, and describe them. Writers take the shards in turn."""
    shards = []
    for first in range(writer * SHARD_BLOCKS, len(blocks), writers * SHARD_BLOCKS):
        path = folder / f"train-{first // SHARD_BLOCKS:05d}.tar"
        shards.append(_write_shard(path, first, blocks[first : first + SHARD_BLOCKS]))
    return shards


def _write_shard(path: Path, first: int, blocks: Sequence[SetAside]) -> Shard:
    """Copy blocks from their scratch files to one tar, as samples numbered from `first`, and describe the shard."""
    spans = []
    with path.open("wb") as file, TarWriter(file, mtime=0) as writer:
        for number, block in enumerate(blocks, first):
            with block.file.open("rb") as scratch:
                scratch.seek(block.offset)
                arrays = {f"{name}.npy": np.load(scratch) for name in block.names}
            start = writer.tarstream.offset
            writer.write({"__key__": f"{number:08d}", **arrays})
            spans.append((start, writer.tarstream.offset - start, len(arrays["lengths.npy"]), block.corpus))
    sync(path)
    with path.open("rb") as written:
        entries = [
            Block(offset, size, zlib.crc32(written.read(size)), examples, corpus)
            for offset, size, examples, corpus in spans
        ]
    return Shard(
        name=path.name, size=path.stat().st_size, sha256=remembered_digest(path, "sha256"), table=packed(entries)
    )


def read_block(folder: Path | Store, shard: str, block: Block) -> Examples:
    """Return the examples of one block of the named shard. Raise `Damaged` if a local block fails its checksum."""
    # The bytes are fetched here because WebDataset expands names, and ends a damaged tar early in silence.
    return _examples_in(_checked_bytes(folder, shard, block))


def _checked_bytes(folder: Path | Store, shard: str, block: Block) -> bytes:
    """Return a block's bytes from a folder or a store, having compared them with its checksum."""

    def is_whole(content: bytes) -> bool:
        return zlib.crc32(content) == block.crc32

    if isinstance(folder, Store):
        try:
            return folder.read(shard, block.offset, block.offset + block.size, is_whole)
        except FileNotFoundError:
            raise Damaged(f"the shard {shard} is missing from {folder.address}") from None
    with (folder / shard).open("rb") as file:
        file.seek(block.offset)
        content = file.read(block.size)
    if not is_whole(content):
        raise Damaged(
            f"the shard {folder / shard} is damaged near byte {block.offset}. Move {folder} aside and prepare again"
        )
    return content


def _examples_in(content: bytes) -> Examples:
    """Return the examples that a block's bytes hold."""
    arrays = {
        member["fname"].split(".")[1]: np.load(io.BytesIO(member["data"]), allow_pickle=False)
        for member in tar_file_iterator(io.BytesIO(content + _END_OF_TAR))
    }
    lengths = arrays.pop("lengths").astype(np.int64)
    names = ["source", "target", *sorted(arrays.keys() - {"source", "target"})]
    return Examples.from_arrays(
        {name: Sentences(arrays[name], lengths[:, column]) for column, name in enumerate(names)}
    )
