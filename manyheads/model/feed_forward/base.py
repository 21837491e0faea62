"""The interface of the feed-forward sublayer."""

from torch import Tensor

from manyheads.model.batch import Tokens
from manyheads.model.sublayer import Sublayer


class FeedForward(Sublayer):
    """The base class of a layer's feed-forward sublayer."""

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Transform each token: [tokens, d_model] -> the same.

        Sentences are packed end to end, so treat each token by itself.
        """
        raise NotImplementedError
