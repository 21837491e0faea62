"""What can be known of the GPU's path with no GPU: on meta tensors, and by tracing with no code generation."""

from functools import partial
from pathlib import Path

import pytest
import torch
from harness import assert_follows, layout, manyheads
from toy import LARGE_OPTIONS, assert_compiles_once

from manyheads.model import batch, compiling
from manyheads.training import learner


@pytest.mark.parametrize("options", [{}, LARGE_OPTIONS | {"window": 4}], ids=["paper", "large"])
def test_flash_layers_trace_whole_and_once_and_never_wait_for_the_device(options):
    """A meta tensor has no values, so asking for one raises."""
    assert_compiles_once(torch.device("meta"), "aot_eager", options)


def test_where_nothing_compiles_the_layers_run_eagerly(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda _: 1 / 0)
    compiling.start_compiling(torch.device("cuda"))
    assert compiling.compiled(abs) is abs


def test_traced_layers_with_hashed_dropout_follow_eager_ones_on_a_split_model(small):
    def as_on_a_gpu(compile_):
        batch.is_hashed = lambda _: True
        if compile_:
            learner.start_compiling = lambda _: compiling.use_backend("aot_eager")

    settings = layout("train.steps=4 train.valid_beam=0 train.best_by=loss")
    manyheads("train", small, *settings, "run_dir=eager", before=partial(as_on_a_gpu, False))
    manyheads(
        "train", small, *settings, *layout("tensor=2 activation_checkpointing=true"), before=partial(as_on_a_gpu, True)
    )
    assert_follows(Path("runs/small"), Path("eager"))
