"""The endless, seeded order of training examples. A position in it is the count of examples before it."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from pathlib import Path

import numpy as np

from manyheads.config.resolved import DataSpec
from manyheads.data.examples import CORPUS, Examples, Sentences, fewer_if_long
from manyheads.data.loader import short_first
from manyheads.data.loader.prefetch import prefetch
from manyheads.data.loader.subword_dropout import SubwordDropout
from manyheads.data.manifest import Block, Manifest, Shard, quotas
from manyheads.data.shards import read_block
from manyheads.data.store import Store
from manyheads.data.task_data import task_of
from manyheads.data.tokenizers.base import TOKENIZER_FILE

WINDOW_EXAMPLES = 64_000
_REQUESTS_AT_ONCE = 8

Run = tuple[Examples, np.ndarray]  # some examples of a window, in order: the window, and indices into it
_Slice = tuple[str, Block, int, int]  # a shard's name, a block, and a range of its examples


@dataclass(frozen=True)
class Order:
    """The order in which training sees the examples of a data folder.

    Each corpus is an endless series of passes, each over its blocks in a new order.

    An epoch takes each corpus's quota from its series, evenly over some windows. A window is shuffled whole.
    """

    folder: Path
    seed: int
    data: DataSpec = field(default_factory=DataSpec)

    @cached_property
    def store(self) -> Store | None:
        return Store(self.data.store) if self.data.store else None

    def windows(self, position: int) -> Iterator[Run]:
        """Yield without end each window's examples, with the order to take them in, starting at `position`.

        From a store, the next window is fetched in the background.
        """
        return prefetch(self._windows(position), 1) if self.store else self._windows(position)

    @cached_property
    def _manifest(self) -> Manifest:
        return Manifest.of(self.folder)

    @cached_property
    def _blocks(self) -> list[np.ndarray]:
        """For each corpus, an array of shape [blocks, 3]: each block's shard, place there, and example count."""
        rows = np.concatenate([_block_rows(shard, number) for number, shard in enumerate(self._manifest.shards)])
        return [rows[rows[:, 3] == corpus, :3] for corpus in range(len(self._manifest.per_epoch))]

    @cached_property
    def _sizes(self) -> list[int]:
        """The count of examples in each corpus."""
        return [int(blocks[:, 2].sum(dtype=np.int64)) for blocks in self._blocks]

    @cached_property
    def _passes(self) -> dict[int, tuple[int, np.ndarray, np.ndarray]]:
        """For each corpus, the number of the pass that `_pass` last worked out, and its result."""
        return {}

    def _pass(self, corpus: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the order of a corpus's blocks in one pass, and the count of examples up to the end of each.

        The last result is kept, since a pass is many windows.
        """
        if corpus not in self._passes or self._passes[corpus][0] != number:
            order = np.random.default_rng([self.seed, 1, corpus, number]).permutation(len(self._blocks[corpus]))
            self._passes[corpus] = number, order, self._blocks[corpus][order, 2].cumsum(dtype=np.int64)
        return self._passes[corpus][1:]

    @property
    def window_tokens(self) -> float:
        """The rough count of tokens that a window has on its longer side."""
        return fewer_if_long(WINDOW_EXAMPLES, self._manifest.mean_length) * self._manifest.mean_length

    @cached_property
    def _varied(self) -> Callable[[Examples, np.random.Generator], Examples]:
        """The function that gives stored examples their random variation, such as subword dropout."""
        manifest = self._manifest
        rate = self.data.subword_dropout
        if not (rate or self.data.task.cls.always_varies):
            return lambda examples, _: examples
        task = task_of(self.data).with_vocabulary(self.folder / TOKENIZER_FILE, manifest.labels, manifest.longest)
        dropout = SubwordDropout(task.tokenizer, rate, manifest.longest) if rate else None
        return partial(task.varied, dropout=dropout)

    @cached_property
    def per_epoch(self) -> list[int]:
        """The count of examples that an epoch takes from each corpus.

        A run may have changed the weights since the data was prepared.
        """
        return quotas(self.data, self._sizes) if self.data.train else self._manifest.per_epoch

    def epochs_at(self, position: int) -> float:
        """Return the passes over the data up to a position. The examples of `data.short_first` do not count."""
        return max(position - self.data.short_first, 0) / sum(self.per_epoch)

    @cached_property
    def _windows_an_epoch(self) -> int:
        return -(-sum(self.per_epoch) // fewer_if_long(WINDOW_EXAMPLES, self._manifest.mean_length))

    def _ranges(self, number: int) -> list[tuple[int, int]]:
        """Return the range of each corpus's series that the window of this number has."""
        windows = self._windows_an_epoch
        return [(quota * number // windows, quota * (number + 1) // windows) for quota in self.per_epoch]

    def _size(self, number: int) -> int:
        return sum(stop - start for start, stop in self._ranges(number))

    def _window(self, number: int, rng: np.random.Generator) -> Run:
        """Read, vary and shuffle the window of this number."""
        ranges = enumerate(self._ranges(number))
        window = self._read([part for corpus, span in ranges for part in self._slices(corpus, *span)])
        order = rng.permutation(len(window))
        return self._varied(window, rng), order

    def _windows(self, position: int) -> Iterator[Run]:
        """Yield the windows as `windows` does: those of `data.short_first`, and then each epoch's."""
        yield from self._short_windows(position)
        windows = self._windows_an_epoch
        epoch, skip = divmod(max(position - self.data.short_first, 0), sum(self.per_epoch))
        for number in count(epoch * windows):
            size = self._size(number)
            if skip < size:
                rng = np.random.default_rng([self.seed, 0, number])
                window, order = self._window(number, rng)
                # In the first `both_directions` epochs, half of the examples run from target to source.
                early = (self.data.both_directions * windows - number) * size
                if early > 0:
                    window = window.swapped((rng.random(size) < 0.5) & (order.argsort() < early))
                yield window, order[skip:]
            skip = max(skip - size, 0)

    def _short_windows(self, skip: int) -> Iterator[Run]:
        """Yield the short examples that come before the first epoch, but for the first `skip` of them.

        They are drawn from that epoch's last windows, which a short run never reaches and so does not repeat.
        """

        def window_of(stage: int) -> int:
            return (-1 - stage) % self._windows_an_epoch

        sizes = (self._size(window_of(number)) for number in count())
        for number, stage in enumerate(short_first.stages(self.data.short_first, sizes)):
            if skip < stage.size:
                window, order = self._window(window_of(number), np.random.default_rng([self.seed, 2, number]))
                yield window, stage.drawn(window, order)[skip:]
            skip = max(skip - stage.size, 0)

    def _slices(self, corpus: int, start: int, stop: int) -> Iterator[_Slice]:
        """Yield the parts of blocks that hold examples `start` to `stop` of a corpus's endless series."""
        blocks = self._blocks[corpus]
        while start < stop:
            passes, offset = divmod(start, self._sizes[corpus])
            order, ends = self._pass(corpus, passes)
            for place in range(ends.searchsorted(offset, "right"), len(blocks)):
                shard, row, _ = blocks[order[place]].tolist()
                name = self._manifest.shards[shard].name
                block = self._manifest.shards[shard].block(row)
                first = offset - int(ends[place]) + block.examples
                taken = min(block.examples - first, stop - start)
                yield name, block, first, first + taken
                start += taken
                offset += taken
                if start == stop:
                    return

    def _read(self, slices: list[_Slice]) -> Examples:
        """Read the blocks of these slices, each once, and return the slices' examples in order."""
        places = list(dict.fromkeys(part[:2] for part in slices))  # a small corpus may come round many times
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            map_places: Callable = pool.map if self.store else map
            read = map_places(lambda place: read_block(self.store or self.folder, *place), places)
            blocks = dict(zip(places, read, strict=True))
        window = Examples.join([blocks[name, block].between(start, stop) for name, block, start, stop in slices])
        if self.data.learns_from != "samples":
            return window
        corpora = np.concatenate([np.full(stop - start, block.corpus) for _, block, start, stop in slices])
        return window.with_arrays(**{CORPUS: Sentences(corpora, np.ones_like(corpora))})


def _block_rows(shard: Shard, number: int) -> np.ndarray:
    """Return a row for each block of a shard: the shard's `number`, the block's place, its size and its corpus."""
    *_, examples, corpus = shard.columns
    columns = [np.full(len(examples), number), np.arange(len(examples)), examples, corpus]
    return np.stack(columns, 1, dtype=np.int32, casting="unsafe")
