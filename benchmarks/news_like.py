"""Synthetic shards: pairs of random ids from a vocabulary of 32,000, with lengths like those of news sentences."""

from pathlib import Path

import numpy as np

from manyheads.data.examples import Examples, Sentences
from manyheads.data.manifest import MANIFEST_FILE, Manifest
from manyheads.data.shards import BLOCK_EXAMPLES, set_aside, write_shards

MEAN_LENGTH = 28


def write_corpus(folder: Path, pairs: int) -> None:
    rng = np.random.default_rng(0)

    def block() -> Examples:
        lengths = rng.gamma(3, MEAN_LENGTH / 3, BLOCK_EXAMPLES) * rng.normal(1, 0.1, (2, BLOCK_EXAMPLES))
        return Examples(
            *(Sentences(rng.integers(4, 32000, side.sum()), side) for side in lengths.clip(2, 256).astype(int))
        )

    blocks = ((number, 0, block()) for number in range(pairs // BLOCK_EXAMPLES))
    Manifest(
        made_from={},
        vocab_size=32000,
        tokenizer_sha256="",
        examples=pairs,
        source_tokens=pairs * MEAN_LENGTH,
        target_tokens=pairs * MEAN_LENGTH,
        longest=256,
        dropped={},
        kept_apart=[],
        per_epoch=[pairs],
        shards=write_shards(set_aside(blocks, folder / "scratch", 32000), folder),
    ).write(folder / MANIFEST_FILE)
