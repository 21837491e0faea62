"""`average`: which checkpoints it takes, and their mean."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.harness import (
    checkpoints,
    flip_a_bit,
    manyheads,
    metric,
    refused,
    tensors,
)

from manyheads import checkpoint


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


def test_the_average_is_the_mean_in_high_precision_and_plain_safetensors(run):
    manyheads("average", run, "--last", 3, before=lambda: setattr(checkpoint.tensors, "FILE_BYTES", 50_000))
    last = [tensors(path) for path in checkpoints(run)[-3:]]
    files = list(run.glob("model/*.safetensors"))
    found = {name: values for path in files for name, values in load_file(path).items()}
    assert len(files) > 2
    np.testing.assert_equal(
        found, {name: np.mean([t[name] for t in last], 0, np.float64).astype(np.float32) for name in last[0]}
    )


def test_average_takes_the_best_and_passes_over_damage(run):
    manyheads("average", run, "--best", 1)
    bleu = metric(run, "valid/bleu")
    loss = metric(run, "valid/loss")
    assert json.loads((run / "model/model.json").read_text())["steps"] == [max(bleu, key=lambda s: (bleu[s], -loss[s]))]
    flip_a_bit(next(checkpoints(run)[-2].glob("weights-*")))
    assert "Passing over step-00000220" in manyheads("average", run, "--last", 2).err
    assert json.loads((run / "model/model.json").read_text())["steps"] == [200, 240]
    assert "Asked for 50" in manyheads("average", run, "--last", 50).err
    assert "not a run folder" in refused("average", "absent")
