"""A micro-batch for a CUDA graph: padded to one of a few sizes, with all that varies between batches in one tensor.

The padding is a few more sentences. No real token attends to them and no sum counts them, so they change no result.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.backends.generic import Offsets
from manyheads.backends.noise import Noise, token_keys
from manyheads.config.resolved import ModelSpec
from manyheads.data.examples import Examples, Sentences, positions
from manyheads.data.loader.stream import MicroBatch, StepCounts
from manyheads.data.tokenizers.base import UNK
from manyheads.errors import UserError
from manyheads.model.attention.sdpa import AttentionBackend, AttentionBuilder, PackedAttention, reach_of
from manyheads.model.attention.sparse import Pattern
from manyheads.model.aux_losses import RunningSums
from manyheads.model.batch import Batch, Tokens, shares_of, shifted_right
from manyheads.model.losses.base import Output

_TOKEN_SIZES_AN_OCTAVE = 16  # so 2 to 3% of the tokens are padding, on average
_SENTENCE_SIZES_AN_OCTAVE = 2  # a sentence with no tokens costs little
_SMALLEST_STRIDE = 8  # between two sizes: tensor cores need multiples of it


class PassSize(NamedTuple):
    """All that a graph must know of a batch when it is captured."""

    source: int  # tokens
    target: int
    sentences: int
    longest: int  # no sentence has more tokens


def pass_size(lengths: np.ndarray, longest: int) -> tuple[PassSize, int]:
    """For lengths [sentences, 2], return the size to pad to and the count of sentences that the padding needs.

    Each of those has a token on every side that the model has, so that no query is left without a key.
    """
    longest = max(longest, int(lengths.max()))
    counts = lengths.sum(axis=0).tolist()
    added = 1
    while True:
        source, target = (_rounded_up(count + added, _TOKEN_SIZES_AN_OCTAVE) if count else 0 for count in counts)
        if max(source - counts[0], target - counts[1]) <= added * longest:
            sentences = _rounded_up(len(lengths) + added, _SENTENCE_SIZES_AN_OCTAVE)
            return PassSize(source, target, sentences, longest), added
        added += 1


def _rounded_up(count: int, sizes_an_octave: int) -> int:
    """Round a count up to one of at most this many even sizes between two powers of two."""
    octave_start = 1 << (count.bit_length() - 1)
    stride = max(octave_start // sizes_an_octave, _SMALLEST_STRIDE)
    return -(-count // stride) * stride


def _padded(side: Sentences, tokens: int, added: int, sentences: int) -> Sentences:
    """Fill one side up to `tokens` with `added` sentences of even length, and up to `sentences` with empty ones."""
    padding = tokens - len(side.tokens)
    lengths = np.zeros(sentences - len(side.lengths), np.int64)
    lengths[:added] = np.diff(np.arange(added + 1) * padding // added)
    return Sentences.join([side, Sentences(np.full(padding, UNK, side.tokens.dtype), lengths)])


@dataclass(frozen=True)
class StaticBatch:
    """A micro-batch that is padded for a CUDA graph, for a model with a decoder whose attention takes packed tokens."""

    size: PassSize
    values: Tensor  # int64, on the device: see `unpacked`
    examples: Examples  # without the padding
    padded: Examples
    plain: Callable[[], Batch]  # the same micro-batch with no padding, for a step that cannot be replayed
    sums: RunningSums = field(default_factory=RunningSums)

    @classmethod
    def of(
        cls,
        micro: MicroBatch,
        noise: tuple[int, int],
        step: StepCounts,
        model: ModelSpec,
        longest: int,
        device: torch.device,
        plain: Callable[[], Batch],
    ) -> Self:
        """Pad a micro-batch, and put all its values on the device in one tensor.

        `noise` is the seed and the step. `longest` is that of the corpus, so that it seldom changes the size.
        """
        examples = micro.examples
        if examples.further:
            raise UserError(f"CUDA graphs cannot replay examples with {min(examples.further)}: set train.graphs=false")
        size, added = pass_size(examples.lengths, longest)
        source = _padded(examples.source, size.source, added, size.sentences)
        target = _padded(examples.target, size.target, added, size.sentences)
        inputs = _padded(shifted_right(examples.target, model), size.target, added, size.sentences)
        real_counts = examples.lengths.sum(axis=0)
        shares = np.array(shares_of(micro, step)[:2]).view(np.int64)  # their bits
        arrays = [real_counts, shares, target.tokens]
        for side, offset in ((source, micro.source_offset), (inputs, micro.target_offset)):
            keys = token_keys(*noise, offset, len(side.tokens))
            arrays += [side.tokens, positions(side.lengths), keys, np.cumsum([0, *side.lengths])]
        values = to_device(np.concatenate(arrays, dtype=np.int64), device)
        return cls(size, values, examples, Examples(source, target), plain)

    @property
    def token_counts(self) -> tuple[int, int]:
        """The counts of source tokens and of target tokens, with the padding."""
        return self.size.source, self.size.target

    def unpacked(
        self, values: Tensor, attention: AttentionBuilder, loss: Callable[[Output], Tensor], sums: RunningSums
    ) -> Batch:
        """Return the batch that `values` hold. They may be those of any batch of this size, and are read on the device.

        So this can be captured. The parts are copies, since a compiled layer tells a view from a tensor of its own.
        """
        size = self.size
        source_sizes = [size.source] * 3 + [size.sentences + 1]
        target_sizes = [size.target] * 3 + [size.sentences + 1]
        parts = [part.clone() for part in values.split([2, 2, size.target, *source_sizes, *target_sizes])]
        real_counts, share_bits, labels = parts[:3]
        shares = share_bits.view(torch.float64).float()
        sides = []
        starts = []
        for side, sentences in enumerate((self.padded.source, self.padded.target)):
            first = 3 + 4 * side
            ids, places, keys, side_starts = parts[first : first + 4]
            is_real = torch.arange(len(ids), device=ids.device) < real_counts[side]
            noise = Noise(0, 0, 0, keys)  # the keys hold the seed, the step and the offsets
            sides.append(
                Tokens(ids, places, noise, sums=sums, share=shares[side], sentences=sentences, is_real=is_real)
            )
            starts.append(side_starts.int())

        def between(query: int, key: int, causal: bool, pattern: Pattern | None = None) -> AttentionBackend:
            offsets = Offsets(starts[query], starts[key], size.longest, size.longest, reach_of(pattern, causal))
            return PackedAttention(attention.backend, offsets, attention.head_sizes, _needs_padded_attention)

        return Batch(
            examples=self.padded,
            source=sides[0],
            target=sides[1],
            labels=labels,
            encoder_sdpa=attention.by_window(between, side=0, causal=False) if size.source else {},
            decoder_sdpa=attention.by_window(between, side=1, causal=True),
            cross_sdpa=between(1, 0, False) if size.source else None,
            pooling=None,
            loss=loss,
            loss_share=sides[1].share,
            label_share=sides[1].share,
            sums=sums,
        )


def _needs_padded_attention() -> AttentionBackend:
    """Refuse the attention that the kernel for packed tokens cannot do, since a graph cannot replay it."""
    raise NotImplementedError("attention with a bias, dropout or other head sizes is padded anew for each batch")
