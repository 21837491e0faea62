"""What a prepared data folder holds, and what it was made from."""

import base64
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, model_validator

from manyheads.files import Record, sha256_of_json

MANIFEST_FILE = "manifest.json"
VALID_FILE = "valid.json"


class Block(NamedTuple):
    """One WebDataset sample: its bytes within the shard, their checksum, and its examples' count and corpus."""

    offset: int
    size: int
    crc32: int
    examples: int
    corpus: int


def packed(blocks: Sequence[Block]) -> str:
    """By column, compressed, as text. As JSON's own lists, a billion pairs' blocks take seconds to parse."""
    return base64.b64encode(zlib.compress(np.array(blocks, "<u8").T.tobytes())).decode()


class Shard(BaseModel):
    name: str
    size: int
    sha256: str
    table: str  # its blocks, `packed`

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, values: Any) -> Any:
        return values | {"table": packed(values["blocks"])} if "blocks" in values else values

    @property
    def columns(self) -> np.ndarray:
        """[the fields of a block, blocks]"""
        return np.frombuffer(zlib.decompress(base64.b64decode(self.table)), "<u8").reshape(len(Block._fields), -1)

    def block(self, number: int) -> Block:
        return Block(*self.columns[:, number].tolist())

    @property
    def blocks(self) -> list[Block]:
        return [Block(*fields) for fields in self.columns.T.tolist()]


class Manifest(Record):
    FORMAT = 2

    made_from: dict[str, Any]  # by config key: a setting, or a fingerprint of the files that the key names
    task: str = "translation"
    labels: list[str] = []
    vocab_size: int
    tokenizer_sha256: str
    examples: int
    per_epoch: list[int]  # the examples that an epoch takes from each corpus
    source_tokens: int
    target_tokens: int
    longest: int
    dropped: dict[str, int]
    kept_apart: list[str]  # fingerprints of the validation and test sets whose sentences were left out
    shards: list[Shard]

    @classmethod
    def of(cls, folder: Path) -> "Manifest":
        """It is parsed once, however often it is asked for. Do not change it."""
        path = folder / MANIFEST_FILE
        return _parsed(path.absolute(), path.read_bytes() if path.is_file() else None)

    @property
    def fingerprint(self) -> str:
        """Of all that a run depends on. Scores on two validation sets could not be ranked together."""
        shards = [shard.sha256 for shard in self.shards]
        return sha256_of_json(
            [
                self.tokenizer_sha256,
                shards,
                self.per_epoch,
                *(self.made_from[key] for key in ("data.valid", "data.valid setting")),
            ]
        )

    @property
    def mean_length(self) -> float:
        """Of the longer side, which is the one that fills a batch."""
        return max(self.source_tokens, self.target_tokens) / self.examples


@lru_cache(maxsize=1)
def _parsed(path: Path, _content: bytes | None) -> Manifest:
    return Manifest.read(path)


class HeldOut(Record):
    """A validation or test set."""

    rows: list[tuple[str, ...]]  # the source, with its prefix, and then each reference
    target_lang: str
    source_lang: str = ""

    @property
    def languages(self) -> tuple[str, str]:
        return self.source_lang, self.target_lang

    @property
    def sources(self) -> list[str]:
        return [row[0] for row in self.rows]

    @property
    def references(self) -> list[tuple[str, ...]]:
        """One for each reference translation."""
        return list(zip(*self.rows, strict=True))[1:]

    @property
    def fingerprint(self) -> str:
        return sha256_of_json(self.model_dump(exclude={"source_lang"}))  # as data of format 1 has recorded it
