"""The interface of a position encoding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from torch import Tensor, nn

from manyheads.config.choice import Configurable
from manyheads.config.resolved import ModelSpec
from manyheads.errors import UserError
from manyheads.model.batch import Tokens
from manyheads.parallel.group import Group

ActsOn = Literal["embeddings", "queries_and_keys", "scores"]
Distances = Callable[[], Tensor]  # returns how far each key is ahead of each query, in a shape of the kernel's choice


@dataclass(frozen=True)
class PositionSite:
    """The stack that an encoding serves, and this rank's place in the job."""

    side: str  # `source` for the encoder, and `target` for the decoder
    config: ModelSpec
    group: Group  # the ranks of the tensor split

    @property
    def is_causal(self) -> bool:
        """Whether the stack is the decoder, in which a token sees no later one."""
        return self.side == "target"

    @property
    def own_heads(self) -> slice:
        """The attention heads that this tensor rank computes."""
        count = self.config.heads // self.group.size
        return slice(self.group.rank * count, (self.group.rank + 1) * count)


class Positions(nn.Module, Configurable):
    """A module that tells a stack where its tokens are. Each stack has one, which all its layers share.

    `acts_on` says what `forward` returns:

    - `embeddings`: [tokens, d_model], which is added to the embeddings.
    - `queries_and_keys`: [tokens, d_k], the sine and the cosine by which each pair of features is rotated.
    - `scores`: [this rank's heads, *the shape of `distances()`], which is added to self-attention's scores.

    A class declared with `captures=True` can be replayed from a CUDA graph, as a sublayer can.
    """

    acts_on: ClassVar[ActsOn] = "embeddings"
    has_a_row_for_each_place: ClassVar[bool] = False  # then a trained model's `max_positions` cannot change
    captures: ClassVar[bool] = False
    capture_obstacle: ClassVar[str] = ""  # why it does not, for the log

    def __init_subclass__(cls, captures: bool = False) -> None:
        if cls.acts_on not in get_args(ActsOn):
            raise UserError(f"{cls.__name__}.acts_on must be one of {', '.join(get_args(ActsOn))}, not {cls.acts_on!r}")
        cls.captures = captures

    def __init__(self, site: PositionSite, settings: Any = None) -> None:
        super().__init__()
        self.site = site
        self.settings = settings

    def forward(self, tokens: Tokens, distances: Distances) -> Tensor:
        """Return the encoding of these tokens, as `acts_on` describes it."""
        raise NotImplementedError

    def counted_on(self, counts: Tensor, ids: Tensor) -> Tensor:
        """In decoding, return each hypothesis's `tokens.counts` once it has gained one of these ids.

        Only an encoding that counts something other than tokens needs this, since a step sees no earlier ids.
        """
        return counts
