"""Training on pairs in both directions."""

from itertools import islice

import numpy as np
import pytest
from support.toy import as_pairs

from manyheads.config.loading import load_config
from manyheads.data.loader.order import Order
from manyheads.data.loader.stream import training_steps

pytestmark = pytest.mark.quick


def test_half_of_the_pairs_are_reversed_for_the_given_epochs_wherever_the_run_resumes(small):
    def pairs(position, *overrides):
        config = load_config(small, overrides)
        steps = training_steps(Order(config.data_dir, config.seed, config.resolved_data), position, 500, 500, 0, 1)
        return list(islice((pair for step in steps for pair in as_pairs(step.micro_batches[0].examples)), 500))

    plain = pairs(0)
    both = pairs(0, "data.both_directions=1.5")
    epoch = sum(Order(small.parent / "data", 1)._manifest.per_epoch)
    reversed_at = np.flatnonzero([one != other for one, other in zip(plain, both, strict=True)])
    assert all(both[place] == plain[place][::-1] for place in reversed_at)
    assert 1.4 * epoch < reversed_at[-1] < 1.5 * epoch and len(reversed_at) == pytest.approx(0.75 * epoch, rel=0.2)
    assert pairs(250, "data.both_directions=1.5")[:250] == both[250:]
