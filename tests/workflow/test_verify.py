"""`verify` on layouts that are right, and on ones with a planted mistake."""

from pathlib import Path

import pytest
import torch
from support.harness import (
    Command,
    at_step,
    layout,
    manyheads,
)

from manyheads.parallel import tensor

RUN = Path("runs/small")


def test_verify_passes_a_right_layout_and_fails_a_wrong_one(small):
    assert "matches one process" in manyheads("verify", small, *layout("tensor=2 pipeline=2"), "--steps", 3).out
    assert not RUN.exists()

    def forget_a_sum():
        tensor._CopyToGroup.backward = staticmethod(lambda _, grad: (torch.clone(grad), None, None))

    outcome = Command("verify", small, "parallel.tensor=2", "--steps", 3, before=forget_a_sum).finish()
    assert outcome.code == 1
    assert "differs from one process, first at step 1" in outcome.err


@pytest.mark.parametrize(
    ("is_spoilt", "verdict"),
    [
        (lambda trainer: trainer.grid.world.size > 1, "with other micro-batches stays within them"),
        (
            lambda trainer: trainer.grid.world.size > 1 or trainer.config.train.micro_batch_tokens < 110,
            "from itself too",
        ),
    ],
    ids=["by the layout", "by any change"],
)
def test_verify_tells_a_later_difference_from_the_growth_of_rounding(small, is_spoilt, verdict):
    def drift(trainer, step):
        for fragment in trainer.engine.fragments() if step.number == 2 and is_spoilt(trainer) else ():
            fragment.weights.mul_(1.1)

    outcome = Command("verify", small, "parallel.data=2", "--steps", 2, before=at_step(drift)).finish()
    assert outcome.code == 1
    assert "first at step 2" in outcome.err and verdict in outcome.err
