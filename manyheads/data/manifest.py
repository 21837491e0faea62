"""What a prepared data folder holds, and what it was made from."""

import base64
import itertools
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, model_validator

from manyheads.config.resolved import DataSpec
from manyheads.files import Record, sha256_of_json

MANIFEST_FILE = "manifest.json"
VALID_FILE = "valid.json"
_NO_DOCUMENT = -1


class Block(NamedTuple):
    """One WebDataset sample: its bytes within the shard, their checksum, and its examples' count and corpus."""

    offset: int
    size: int
    crc32: int
    examples: int
    corpus: int


def packed(blocks: Sequence[Block]) -> str:
    """Return a table of blocks as text: by column, compressed, and in base64.

    As JSON's own lists, a billion pairs' blocks take seconds to parse.
    """
    return base64.b64encode(zlib.compress(np.array(blocks, "<u8").T.tobytes())).decode()


class Shard(BaseModel):
    """The manifest's entry for one tar file of blocks."""

    name: str
    size: int
    sha256: str
    table: str  # its blocks, `packed`

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, values: Any) -> Any:
        """Return a shard's stored fields with their `table`, which format 1 has as a plain list named `blocks`.

        The fields of a later format are returned as they are.
        """
        return values | {"table": packed(values["blocks"])} if "blocks" in values else values

    @property
    def columns(self) -> np.ndarray:
        """The unpacked table of blocks, of shape [the fields of `Block`, blocks]."""
        return np.frombuffer(zlib.decompress(base64.b64decode(self.table)), "<u8").reshape(len(Block._fields), -1)

    def block(self, number: int) -> Block:
        """Return the entry of this shard's block with this number."""
        return Block(*self.columns[:, number].tolist())

    @property
    def blocks(self) -> list[Block]:
        return [Block(*fields) for fields in self.columns.T.tolist()]


class Manifest(Record):
    """The description of a data folder: what it was made from, its counts of examples and tokens, and its shards."""

    FORMAT = 2

    made_from: dict[str, Any]  # by config key: a setting, or a fingerprint of the files that the key names
    task: str = "translation"
    labels: list[str] = []
    further_arrays: list[str] = []  # that its examples have beside their source and target
    vocab_size: int
    tokenizer_sha256: str
    added_characters: int = 0  # to the vocabulary of `train.init_from`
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
        """Return a data folder's manifest. It is parsed once, however often it is asked for, so do not change it."""
        path = folder / MANIFEST_FILE
        return _parsed(path.absolute(), path.read_bytes() if path.is_file() else None)

    @property
    def fingerprint(self) -> str:
        """A hash of all in the data that a run depends on.

        That includes the validation set, since scores on two validation sets could not be ranked together.
        """
        shards = [shard.sha256 for shard in self.shards]
        validation = [self.made_from["data.valid"], self.made_from["data.valid setting"]]
        return sha256_of_json([self.tokenizer_sha256, shards, self.per_epoch, *validation])

    @property
    def mean_length(self) -> float:
        """The mean length in tokens of the longer side, which is the one that fills a batch."""
        return max(self.source_tokens, self.target_tokens) / self.examples


@lru_cache(maxsize=1)
def _parsed(path: Path, _content: bytes | None) -> Manifest:
    """Read the manifest at `path`. `_content` is only part of the cache's key, so that a changed file is read anew."""
    return Manifest.read(path)


def quotas(data: DataSpec, sizes: Sequence[int]) -> list[int]:
    """Return how many examples an epoch takes from each training corpus, given their sizes.

    It goes as weight x size^(1 / temperature), where weight 1 sees the largest once. The same then goes for the pairs
    of languages, by their sums and `pair_temperature`.
    """
    largest = max(sizes)
    by_languages = Counter[tuple]()
    shares = [
        entry.weight * largest * (size / largest) ** (1 / data.temperature)
        for entry, size in zip(data.train, sizes, strict=True)
    ]
    for entry, share in zip(data.train, shares, strict=True):
        by_languages[data.languages_of(entry)] += share  # type: ignore[assignment]
    counts = []
    for entry, share in zip(data.train, shares, strict=True):
        relative_sum = by_languages[data.languages_of(entry)] / max(by_languages.values())
        if share:
            counts.append(max(round(share * relative_sum ** (1 / data.pair_temperature - 1)), 1))
        else:
            counts.append(0)
    return counts


class Part(NamedTuple):
    """One of several validation sets."""

    rows: int
    source_lang: str
    target_lang: str


class HeldOut(Record):
    """A validation or test set, or several validation sets one after another."""

    rows: list[tuple[str, ...]]  # the source, with its prefix, and then each reference
    target_lang: str
    source_lang: str = ""
    parts: list[Part] = []
    rejected: list[str] = []  # for each row, a worse text than its reference, or a blank; or none at all
    documents: list[int] = []  # for each row, the number of its document; or none at all

    @classmethod
    def joined(cls, sets: Sequence["HeldOut"]) -> "HeldOut":
        """Return these sets as one, which `by_name` can part again. A single set is returned as it is."""
        if len(sets) == 1:
            return sets[0]
        parts = [Part(len(held_out.rows), *held_out.languages) for held_out in sets]
        rows = [row for held_out in sets for row in held_out.rows]
        rejected = [text for held_out in sets for text in held_out.rejected or [""] * len(held_out.rows)]
        documents = [
            number for held_out in sets for number in held_out.documents or [_NO_DOCUMENT] * len(held_out.rows)
        ]
        return cls(
            rows=rows,
            target_lang="",
            parts=parts,
            rejected=rejected if any(rejected) else [],
            documents=documents if any(held_out.documents for held_out in sets) else [],
        )

    def by_name(self) -> dict[str, "HeldOut"]:
        """Return the sets that were joined in this one, by name. A single set has the empty name.

        Several sets are named by their languages, and numbered where those are the same.
        """
        sets: dict[str, HeldOut] = {}
        rows = iter(self.rows)
        rejected = iter(self.rejected)
        documents = iter(self.documents)
        for count, source, target in self.parts:
            stem = source or "set"
            if target:
                stem += f"-{target}"
            name = stem
            number = 1
            while name in sets:
                number += 1
                name = f"{stem}-{number}"
            sets[name] = HeldOut(
                rows=list(itertools.islice(rows, count)),
                rejected=list(itertools.islice(rejected, count)),
                documents=[number for number in itertools.islice(documents, count) if number != _NO_DOCUMENT],
                source_lang=source,
                target_lang=target,
            )
        return sets or {"": self}

    @property
    def languages(self) -> tuple[str, str]:
        return self.source_lang, self.target_lang

    @property
    def sources(self) -> list[str]:
        return [row[0] for row in self.rows]

    def plain_sources(self, prefix: str | None, tags: Collection[str]) -> list[str]:
        """Return the sources as a person would read them, without a model's prefix and tags."""
        return [
            " ".join(word for word in text.removeprefix(prefix or "").split() if word not in tags)
            for text in self.sources
        ]

    @property
    def references(self) -> list[tuple[str, ...]]:
        """The columns after the source: for each reference translation, its text for every row."""
        return list(zip(*self.rows, strict=True))[1:]

    @property
    def fingerprint(self) -> str:
        """A hash of the rows and the target language."""
        later_keys = {"source_lang", "parts", *(key for key in ("rejected", "documents") if not getattr(self, key))}
        return sha256_of_json(self.model_dump(exclude=later_keys))  # as data of format 1 has recorded it
