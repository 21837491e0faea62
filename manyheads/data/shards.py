"""WebDataset shards whose samples are blocks of examples, each of which can be read and checked alone."""

import io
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
from manyheads.errors import Damaged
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


def set_aside(blocks: Iterable[tuple[int, int, Examples]], path: Path, id_count: int) -> list[SetAside]:
    """Each block comes with its chunk and its corpus. Tokens, labels and places are all below `id_count`."""
    token_type, places = np.min_scalar_type(id_count - 1), []
    with path.open("wb") as file:
        for chunk, corpus, block in blocks:
            places.append(SetAside(chunk, corpus, path, file.tell()))
            np.save(file, block.lengths.astype(np.uint32))
            for side in (block.source, block.target):
                np.save(file, side.tokens.astype(token_type))
    return places


def write_shards(blocks: Sequence[SetAside], folder: Path, writer: int = 0, writers: int = 1) -> list[Shard]:
    """Writers take the shards in turn."""
    return [
        _write_shard(folder / f"train-{first // SHARD_BLOCKS:05d}.tar", first, blocks[first : first + SHARD_BLOCKS])
        for first in range(writer * SHARD_BLOCKS, len(blocks), writers * SHARD_BLOCKS)
    ]


def _write_shard(path: Path, first: int, blocks: Sequence[SetAside]) -> Shard:
    spans = []
    with path.open("wb") as file, TarWriter(file, mtime=0) as writer:
        for number, block in enumerate(blocks, first):
            with block.file.open("rb") as scratch:
                scratch.seek(block.offset)
                arrays = {f"{name}.npy": np.load(scratch) for name in ("lengths", "source", "target")}
            start = writer.tarstream.offset
            writer.write({"__key__": f"{number:08d}", **arrays})
            spans.append((start, writer.tarstream.offset - start, len(arrays["lengths.npy"]), block.corpus))
    sync(path)
    with path.open("rb") as written:
        entries = [Block(offset, size, zlib.crc32(written.read(size)), *rest) for offset, size, *rest in spans]
    return Shard(
        name=path.name, size=path.stat().st_size, sha256=remembered_digest(path, "sha256"), table=packed(entries)
    )


def read_block(folder: Path | Store, shard: str, block: Block) -> Examples:
    # The bytes are fetched here because WebDataset expands names, and ends a damaged tar early in silence.
    def is_whole(content: bytes) -> bool:
        return zlib.crc32(content) == block.crc32

    if isinstance(folder, Store):
        try:
            content = folder.read(shard, block.offset, block.offset + block.size, is_whole)
        except FileNotFoundError:
            raise Damaged(f"the shard {shard} is missing from {folder.address}") from None
    else:
        with (folder / shard).open("rb") as file:
            file.seek(block.offset)
            content = file.read(block.size)
        if not is_whole(content):
            raise Damaged(
                f"the shard {folder / shard} is damaged near byte {block.offset}. Move {folder} aside and prepare again"
            )
    arrays = {
        member["fname"].split(".")[1]: np.load(io.BytesIO(member["data"]), allow_pickle=False)
        for member in tar_file_iterator(io.BytesIO(content + _END_OF_TAR))
    }
    lengths = arrays["lengths"].astype(np.int64)
    return Examples(Sentences(arrays["source"], lengths[:, 0]), Sentences(arrays["target"], lengths[:, 1]))
