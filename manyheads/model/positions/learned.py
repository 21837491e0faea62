"""Learned positions, with BERT's token types."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.data.tokenizers.base import EOS
from manyheads.model.batch import Tokens
from manyheads.model.positions.base import Distances, Positions, PositionSite
from manyheads.parallel.parameters import Init, new_parameter


class Learned(Positions, captures=True):
    """Adds a learned vector for each token's place to its embedding."""

    has_a_row_for_each_place = True

    def __init__(self, site: PositionSite, settings: Any = None) -> None:
        super().__init__(site, settings)
        config = site.config
        init = Init("normal", (config.d_model**-0.5,))
        self.weight = new_parameter((config.max_positions, config.d_model), init)
        self.token_types = new_parameter((config.token_types, config.d_model), init) if config.token_types else None

    def forward(self, tokens: Tokens, distances: Distances) -> Tensor:
        x = F.embedding(tokens.positions, self.weight)
        if self.token_types is None:
            return x
        if not self.site.config.two_texts:
            return x + self.token_types[0]
        second_type = self.token_types[:2][-1]  # RoBERTa has only one
        return x + torch.where(_is_in_second_text(tokens)[:, None], second_type, self.token_types[0])


def _is_in_second_text(tokens: Tokens) -> Tensor:
    """Mark the tokens of each pair of texts that come after its first end token."""
    is_end = (tokens.ids == EOS).long()
    ends_before = is_end.cumsum(0) - is_end
    return ends_before > ends_before[tokens.first_of_sentence]
