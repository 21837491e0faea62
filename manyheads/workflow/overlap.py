"""How much of a test set the training data has, for a set that `prepare` did not keep out of it.

It reads the shards, so it needs no text, and counts the sentences that have the very same tokens.
"""

import numpy as np

from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import Corpus, training_corpora
from manyheads.data.examples import Examples, Sentences, positions
from manyheads.data.manifest import MANIFEST_FILE, HeldOut, Manifest
from manyheads.data.shards import read_block
from manyheads.data.store import Store
from manyheads.data.tokenizers.base import TOKENIZER_FILE, with_prefix


def rows_trained_on(held_out: HeldOut, prefix: str, config: Config) -> int | None:
    """Count the rows that share a sentence with the run's data, in any phase. None if that data is not all at hand."""
    phases = {phase.data_dir: phase for phase in config.after(0)}
    if "encoder" not in config.task.cls.stacks or not all((folder / MANIFEST_FILE).exists() for folder in phases):
        return None
    rows = [(source.removeprefix(prefix).lstrip(), *rest) for source, *rest in held_out.rows]
    rows = [row for row in rows if all(row[:2])]
    is_seen = np.zeros(len(rows), bool)
    for folder, phase in phases.items():
        manifest = Manifest.of(folder)
        if held_out.fingerprint in manifest.kept_apart:
            continue
        hashes_by_corpus = [
            _hashes_in(corpus, rows, phase, manifest) for corpus in training_corpora(phase.resolved_data)
        ]
        storage = Store(phase.data.store) if phase.data.store else folder
        for shard in manifest.shards:
            for block in shard.blocks:
                stored = np.concatenate(_hashes_of_sides(read_block(storage, shard.name, block).ungrouped()))
                is_seen |= np.isin(hashes_by_corpus[block.corpus], stored).any(axis=0)
    return int(is_seen.sum())


def _hashes_in(corpus: Corpus, rows: list[tuple[str, ...]], config: Config, manifest: Manifest) -> np.ndarray:
    """Return [ways, rows]: each row's sentences as this corpus would store them, in either direction."""
    task = corpus.task.with_vocabulary(config.data_dir / TOKENIZER_FILE, manifest.labels, config.data.max_length)
    task = task.between(*corpus.languages)
    if not task.target_is_text or task.answers_recur:
        return _hashes(Sentences.join([task.encode([row]).between(0, 1).source for row in rows]))[None]
    hashes = []
    for source, target in ((0, 1), (1, 0)):
        pairs = [(with_prefix(corpus.prefix, row[source]), row[target]) for row in rows]
        hashes += _hashes_of_sides(task.encode(pairs))
    return np.stack(hashes)


def _hashes_of_sides(examples: Examples) -> list[np.ndarray]:
    """Return the hashes of the sources, and those of the targets unless the targets are spans."""
    return [_hashes(examples.source)] if examples.has_spans else [_hashes(examples.source), _hashes(examples.target)]


def _hashes(sentences: Sentences) -> np.ndarray:
    """Return 64 bits for each sentence: the sum of its tokens, each times a random number for its place."""
    places = positions(sentences.lengths)
    factors = np.random.PCG64(0).random_raw(int(places.max()) + 1)
    return np.add.reduceat((sentences.tokens.astype(np.uint64) + np.uint64(1)) * factors[places], sentences.starts)
