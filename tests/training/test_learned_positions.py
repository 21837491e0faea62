"""Position encodings of a user's that have parameters, on real ranks."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.harness import checkpoints, layout, manyheads, tensors
from torch import nn

import manyheads as package

ONE_STEP = layout("train.steps=1 train.validate_every=0 model.norm=pre")


class Slopes(package.Positions):
    acts_on = "scores"

    def __init__(self, site, settings=None):
        super().__init__(site, settings)
        self.rates = nn.Parameter(torch.linspace(0.1, 0.4, site.config.heads))

    def forward(self, tokens, distances):
        return (distances().abs()[..., None] * -self.rates[self.site.own_heads]).movedim(-1, 0)


class Frequencies(package.Positions):
    acts_on = "queries_and_keys"

    def __init__(self, site, settings=None):
        super().__init__(site, settings)
        self.rates = nn.Parameter(torch.linspace(0.1, 0.9, site.config.key_size // 2))

    def forward(self, tokens, distances):
        angles = tokens.positions[:, None] * self.rates
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def first_moment(run):
    """After one step, it is a tenth of the gradient."""
    return tensors(checkpoints(Path(run))[-1], "optimizer")["positions.source.rates.exp_avg"]


@pytest.mark.parametrize(
    ("name", "reversible"), [("Slopes", "false"), ("Frequencies", "false"), ("Frequencies", "true")]
)
def test_their_gradient_is_the_same_under_a_tensor_split(small, name, reversible):
    settings = (small, f"model.positions={__name__}:{name}", f"model.reversible={reversible}", *ONE_STEP)
    manyheads("train", *settings, "run_dir=one")
    manyheads("train", *settings, "run_dir=split", "parallel.tensor=2")
    assert first_moment("one").all()
    np.testing.assert_allclose(first_moment("split"), first_moment("one"), rtol=1e-3)


def test_a_misspelt_kind_is_refused():
    with pytest.raises(package.UserError, match="acts_on must be one of"):
        type("Misspelt", (package.Positions,), {"acts_on": "score"})
    with pytest.raises(package.UserError, match="mean_over must be labels or examples"):
        type("Misspelt", (package.Loss,), {"mean_over": "sequences"})
