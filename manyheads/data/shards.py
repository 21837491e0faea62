"""WebDataset shards whose samples are blocks of examples, each of which can be read and checked alone."""

import io
import zlib
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import numpy as np
from webdataset import TarWriter
from webdataset.tariterators import tar_file_iterator

from manyheads.data.examples import Examples, Sentences
from manyheads.data.manifest import Block, Shard
from manyheads.data.store import Store
from manyheads.errors import Damaged
from manyheads.files import sha256_of_file, sync

BLOCK_EXAMPLES = 1000
SHARD_BLOCKS = 500
_END_OF_TAR = bytes(1024)


def write_shards(blocks: Iterable[tuple[int, Examples]], folder: Path, id_count: int) -> list[Shard]:
    """Each block comes with the number of its corpus. Tokens, labels and places are all below `id_count`."""
    token_type = np.min_scalar_type(id_count - 1)
    numbered = enumerate(blocks)
    shards: list[Shard] = []
    for first in numbered:
        path = folder / f"train-{len(shards):05d}.tar"
        shards.append(_write_shard(path, chain([first], islice(numbered, SHARD_BLOCKS - 1)), token_type))
    return shards


def _write_shard(path: Path, blocks: Iterable[tuple[int, tuple[int, Examples]]], token_type: np.dtype) -> Shard:
    spans = []
    with path.open("wb") as file, TarWriter(file, mtime=0) as writer:
        for number, (corpus, block) in blocks:
            start = writer.tarstream.offset
            writer.write(
                {
                    "__key__": f"{number:08d}",
                    "lengths.npy": block.lengths.astype(np.uint32),
                    "source.npy": block.source.tokens.astype(token_type),
                    "target.npy": block.target.tokens.astype(token_type),
                }
            )
            spans.append((start, writer.tarstream.offset - start, len(block), corpus))
    sync(path)
    with path.open("rb") as written:
        entries = [Block(offset, size, zlib.crc32(written.read(size)), *rest) for offset, size, *rest in spans]
    return Shard(name=path.name, size=path.stat().st_size, sha256=sha256_of_file(path), blocks=entries)


def read_block(folder: Path | Store, shard: str, block: Block) -> Examples:
    # The bytes are fetched here because WebDataset expands names, and ends a damaged tar early in silence.
    def is_whole(content: bytes) -> bool:
        return zlib.crc32(content) == block.crc32

    if isinstance(folder, Store):
        try:
            content = folder.read(shard, block.offset, block.offset + block.size, is_whole)
        except FileNotFoundError:
            raise Damaged(f"the shard {folder.address}/{shard} is missing") from None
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
