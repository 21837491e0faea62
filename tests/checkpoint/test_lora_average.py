"""The average of checkpoints that hold adapters."""

from pathlib import Path

import numpy as np
from support.harness import (
    checkpoints,
    layout,
    manyheads,
)

from manyheads.checkpoint.model_folder import ModelFolder

RUN = Path("runs/small")


def test_an_average_with_lora_is_the_mean_of_the_changes(small, trained):
    settings = "train.lora.rank=2 train.steps=3 train.checkpoint_every=1 train.validate_every=0 optimizer.lr=0.5"
    manyheads("train", small, f"train.init_from={trained}", *layout(settings))
    manyheads("average", RUN)
    for name in ("encoder.0.self_attention.qkv.weight", "decoder.1.feed_forward.down.weight"):
        each = [ModelFolder(folder).merged.read(name) for folder in checkpoints(RUN)]
        assert np.abs(each[0] - each[2]).max() > 0.01
        np.testing.assert_allclose(ModelFolder(RUN / "model").merged.read(name), np.mean(each, 0), atol=1e-5)
