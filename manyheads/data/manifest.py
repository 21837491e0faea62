"""What a prepared data folder holds, and what it was made from."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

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


class Shard(BaseModel):
    name: str
    size: int
    sha256: str
    blocks: list[Block]


class Manifest(Record):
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
        return cls.read(folder / MANIFEST_FILE)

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


class HeldOut(Record):
    """A validation or test set."""

    rows: list[tuple[str, ...]]  # the source, with its prefix, and then each reference
    target_lang: str

    @property
    def sources(self) -> list[str]:
        return [row[0] for row in self.rows]

    @property
    def references(self) -> list[tuple[str, ...]]:
        """One for each reference translation."""
        return list(zip(*self.rows, strict=True))[1:]

    @property
    def fingerprint(self) -> str:
        return sha256_of_json(self.model_dump())
