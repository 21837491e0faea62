"""What a prepared data folder holds, and what it was made from."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from manyheads.files import Record, sha256_of_json

MANIFEST_FILE = "manifest.json"
VALID_FILE = "valid.json"


class Block(NamedTuple):
    """One WebDataset sample: its bytes within the shard, their checksum, and its count of examples."""

    offset: int
    size: int
    crc32: int
    examples: int


class Shard(BaseModel):
    name: str
    size: int
    sha256: str
    blocks: list[Block]


class Manifest(Record):
    made_from: dict[str, Any]  # by config key: a setting, or a fingerprint of the files that the key names
    vocab_size: int
    tokenizer_sha256: str
    examples: int
    source_tokens: int
    target_tokens: int
    longest: int
    dropped: dict[str, int]
    shards: list[Shard]

    @classmethod
    def of(cls, folder: Path) -> "Manifest":
        return cls.read(folder / MANIFEST_FILE)

    @property
    def fingerprint(self) -> str:
        """Of all that a run depends on. Scores on two validation sets could not be ranked together."""
        shards = [shard.sha256 for shard in self.shards]
        return sha256_of_json([self.tokenizer_sha256, shards, self.made_from["data.valid"]])

    @property
    def mean_length(self) -> float:
        """Of the longer side, which is the one that fills a batch."""
        return max(self.source_tokens, self.target_tokens) / self.examples


class ValidationSet(Record):
    pairs: list[tuple[str, str]]
