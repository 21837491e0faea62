"""A new run has the losses and the weights that it had in the last release, in fp32 and with dropout."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.harness import assert_follows, checkpoints, copy_of_release, manyheads, tensors

FORMER_DATA = ("data.add_characters=false", "data.character_coverage=1", "data.length_ratio=1")


@pytest.mark.parametrize("name", ["dense", "experts", "lora"])
def test_a_new_run_has_the_losses_and_weights_of_the_last_release(name, tmp_path):
    """The run starts from the text, so its vocabulary, its batches and its first weights are all today's."""
    copy_of_release("format-2", tmp_path)
    settings = ("run_dir=new", "data.dir=new/data", "train.steps=20", "train.log_every=1")
    manyheads("train", f"{name}.yaml", *settings, *FORMER_DATA)
    released = Path("first-steps", name)
    assert_follows(Path("new"), released)
    weights = tensors(checkpoints(Path("new"))[-1])
    shutil.copytree("runs/lora/checkpoints/frozen", "first-steps/frozen")  # the adapters' index refers to them
    expected = tensors(released)
    assert weights.keys() == expected.keys()
    for key, values in expected.items():
        assert np.linalg.norm(weights[key] - values) <= 1e-3 * np.linalg.norm(values), key
