"""Pruning: by magnitude during a run, and of heads, units and layers after it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.harness import (
    Command,
    assert_follows,
    checkpoints,
    layout,
    manyheads,
    pairs_in,
    refused,
    tensors,
    term_at,
)
from support.toy import write_random_model
from support.toy_tasks import write_task

from manyheads import Translator
from manyheads.checkpoint.tensors import WEIGHTS, TensorShard, write_index, write_tensor_shards


def test_magnitude_pruning_follows_its_schedule_on_any_layout_and_through_a_stop(small):
    plan = "train.sparsity={share: 0.6, start: 1, end: 5, every: 2}"
    command = (
        "train",
        small,
        plan,
        *layout("train.steps=7 train.checkpoint_every=1 train.keep_checkpoints=9 train.valid_beam=0"),
    )
    manyheads(*command, "run_dir=one")
    assert Command(*command, "run_dir=split", *layout("tensor=2 pipeline=2"), before=term_at(4)).finish().code
    manyheads(*command, "run_dir=split", *layout("data=2 zero=3"))
    assert_follows(Path("split"), Path("one"))
    for run in map(Path, ("one", "split")):
        steps = [tensors(each) for each in checkpoints(run)]
        for name in ("encoder.0.self_attention.qkv.weight", "decoder.1.feed_forward.down.weight"):
            shares = [(each[name] == 0).mean() for each in steps]
            assert shares == pytest.approx([0, 0, 0.525, 0.525, 0.6, 0.6, 0.6], abs=1e-3)
            before = abs(steps[1][name])
            is_pruned = steps[2][name] == 0
            assert before[is_pruned].mean() < 0.5 * before[~is_pruned].mean()
            assert not steps[6][name][is_pruned].any()
        assert steps[6]["embeddings.shared.weight"].all()


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_prune_removes_exactly_what_the_model_does_not_use(small, positions):
    """A head, some units and a layer are silenced by hand, so the pruned model must give the same scores."""
    options = {"norm": "pre", "activation": "swiglu", "attention_bias": True, "qk_norm": True, "decoder_layers": 1}
    write_random_model(Path("model"), small.parent / "data/tokenizer.model", positions=positions, **options)
    weights = {name: each.copy() for name, each in tensors(Path("model")).items()}
    rng = np.random.default_rng(0)
    for name, values in weights.items():
        if name.endswith("attention.out.weight"):
            values.reshape(3, -1)[1 if "self" in name else 0] = 0
        elif name.endswith("down.weight"):
            values.reshape(20, -1)[rng.choice(20, 7, replace=False)] = 0
    shards = (TensorShard(name, each.shape, 0, each.ravel()) for name, each in weights.items())
    write_index(Path("model"), WEIGHTS, [write_tensor_shards(Path("model"), WEIGHTS, 1, shards)])
    manyheads("prune", "model", small, "--heads=2", "--d-ff=13", "--examples=20", "--output=pruned")
    pairs = pairs_in(small.parent / "valid")
    before, after = (Translator(name, precision="fp32").score(pairs) for name in ("model", "pruned"))
    torch.testing.assert_close(torch.tensor(after), torch.tensor(before), rtol=1e-4, atol=0)
    assert tensors(Path("pruned"))["encoder.0.self_attention.qkv.weight"].size == 3 * 16 * 24
    assert "cannot keep 4 of model.heads=3" in refused("prune", "model", small, "--heads=4", "--output=no")
    assert "and not for task=" in refused("prune", "model", write_task("task", "tagging"), "--heads=2", "--output=no")


def test_prune_gives_up_the_layer_that_costs_least_and_the_model_is_fine_tuned(small, trained):
    def loss(model):
        return -sum(each.log_probability for each in Translator(model, precision="fp32").score(pairs))

    pairs = pairs_in(small.parent / "train")[:50]
    said = manyheads("prune", trained, small, "--encoder-layers=1", "--examples=50", "--output=pruned").out
    other = Translator(trained, precision="fp32")
    stages = other._ensemble.models[0].model.stages
    stages[0] = stages[0]._replace(encoder=[stages[0].encoder[1 if "encoder layers 0;" in said else 0]])
    assert loss(trained) < loss("pruned") < -sum(each.log_probability for each in other.score(pairs))
    manyheads("train", small, "train.init_from=pruned", "train.steps=10", "train.valid_beam=0", "data.dir=data")
    assert loss("runs/small") < loss("pruned")
