"""Guided alignment (Garg et al., 2019): one head of cross-attention is taught to follow given word alignments."""

from collections.abc import Callable

from torch import Tensor

from manyheads.model.attention.multi_head import CrossAttention
from manyheads.model.batch import Tokens
from manyheads.parallel.tensor import reduce_from_group


class GuidedCrossAttention(CrossAttention, takes_shards=True):
    """Cross-attention whose first head adds a loss for not attending to the source tokens of each token's links."""

    def attend(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, tokens: Tokens, sdpa: Callable[..., Tensor]
    ) -> Tensor:
        if tokens.guide and tokens.aux_losses is not None and keys is not None:
            group = self.site.group
            # Every tensor rank does the same work, so that their backward passes keep in step. The first has the head.
            losses = tokens.guide.cross_entropy(queries[:, 0], keys[:, 0]) * (0.0 if group.rank else 1.0)
            tokens.add_loss("alignment", reduce_from_group(losses, group), self.site.config.guided_alignment)
        return super().attend(queries, keys, values, tokens, sdpa)
