"""Positional encodings: added to the embeddings (section 3.5), or given to self-attention."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manyheads.backends.arrays import to_device
from manyheads.config.schema import ModelConfig
from manyheads.data.tokenizers.base import EOS
from manyheads.parallel.grid import Group
from manyheads.parallel.parameters import Init, new_parameter

RELATIVE_BUCKETS = 32
RELATIVE_REACH = 128  # beyond this, all distances share a bucket

WordMarks = dict[str, np.ndarray]  # by side and id, 1 for a token that moves on by a word


def new_positions(config: ModelConfig, group: Group, causal: bool) -> nn.Module:
    if config.positions == "learned":
        return LearnedPositions(config)
    if config.positions == "relative":
        return RelativeBias(config, group, causal)
    size = config.key_size if config.positions == "rotary" else config.d_model
    return Sinusoids(config.max_positions, size, config.sinusoids)


class Sinusoids(nn.Module):
    """Places [tokens] -> fp32 [tokens, size]. The paper has sines on even features and cosines on odd ones.

    Marian has all the sines first. So has fairseq, which counts from 2, and whose longest wave is the paper's limit.
    """

    def __init__(self, places: int, size: int, layout: str = "paper") -> None:
        super().__init__()
        self._shape, self._layout = (places, size), layout

    @cached_property
    def table(self) -> Tensor:
        """Not a buffer, which would take the type of the weights."""
        places, size = self._shape
        first, span = (2, size - 2) if self._layout == "fairseq" else (0, size)
        features = np.arange(size) if self._layout == "paper" else np.r_[0:size:2, 1:size:2]
        angles = np.arange(first, first + places)[:, None] / 10000 ** (features // 2 * 2 / span)
        return torch.from_numpy(np.where(features % 2 == 0, np.sin(angles), np.cos(angles))).float()

    def forward(self, places: Tensor, _ids: Tensor | None = None) -> Tensor:
        if self.table.device != places.device:  # it is made on the host, wherever the parameters are
            self.table = self.table.to(places.device)
        return F.embedding(places, self.table)


class LearnedPositions(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        init = Init("normal", (config.d_model**-0.5,))
        self.weight = new_parameter((config.max_positions, config.d_model), init)
        self.token_types = new_parameter((config.token_types, config.d_model), init) if config.token_types else None
        self.two_texts = config.two_texts

    def forward(self, places: Tensor, ids: Tensor) -> Tensor:
        """In a pair of texts, the tokens after the first end token are of BERT's second type."""
        x = F.embedding(places, self.weight)
        if self.token_types is None:
            return x
        if not self.two_texts:
            return x + self.token_types[0]
        ends = (ids == EOS).cumsum(0) - (ids == EOS).long()
        is_second = ends > ends[torch.arange(len(ids), device=ids.device) - places]
        return x + torch.where(is_second[:, None], self.token_types[:2][-1], self.token_types[0])


class WordPositions(nn.Module):
    """For a parser: sinusoids of each piece's word, and of the next word at each symbol of the tree.

    With them the decoder finds its place in the sentence without learning to count, which takes a large treebank.
    """

    def __init__(self, config: ModelConfig, marks: WordMarks | None) -> None:
        super().__init__()
        self.sinusoids = Sinusoids(config.max_positions + 1, config.d_model)
        self._marks = marks

    def moves(self, side: str, ids: Tensor) -> Tensor:
        return to_device(self._marks[side], ids.device)[ids] if self._marks else torch.zeros_like(ids)

    def count(self, side: str, ids: Tensor, places: Tensor) -> Tensor:
        """For whole sentences, packed: each token's word, from 0."""
        total = self.moves(side, ids).cumsum(0)
        return total - total[torch.arange(len(ids), device=ids.device) - places]


class RelativeBias(nn.Module):
    """T5's bias on attention scores, by head and by bucket of distance. A stack's layers share it."""

    is_transposed = True  # against other libraries, so that it is split by heads
    buckets: Tensor

    def __init__(self, config: ModelConfig, group: Group, causal: bool) -> None:
        super().__init__()
        self.register_buffer("buckets", torch.from_numpy(_buckets(causal)), persistent=False)
        self.weight = new_parameter((config.heads, RELATIVE_BUCKETS), Init("normal", (config.d_model**-0.5,)), group)

    def forward(self, ahead: Tensor) -> Tensor:
        """How far keys are ahead of queries, in any shape -> [heads, *that shape]"""
        by_distance = F.embedding(self.buckets, self.weight.T)
        return F.embedding(ahead.clamp(-RELATIVE_REACH, RELATIVE_REACH) + RELATIVE_REACH, by_distance).movedim(-1, 0)


def _buckets(causal: bool) -> np.ndarray:
    """For keys from the furthest behind to the furthest ahead."""
    ahead = np.arange(-RELATIVE_REACH, RELATIVE_REACH + 1)
    count = RELATIVE_BUCKETS if causal else RELATIVE_BUCKETS // 2
    distance = np.maximum(-ahead, 0) if causal else abs(ahead)
    near = count // 2  # each of these has a bucket; further ones share buckets that widen geometrically
    far = near + np.log(np.maximum(distance, near) / near) / np.log(RELATIVE_REACH / near) * near + 1e-9
    bucket = np.where(distance < near, distance, np.minimum(far.astype(np.int64), count - 1))
    return bucket if causal else np.where(ahead > 0, bucket + count, bucket)
