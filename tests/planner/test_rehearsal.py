"""`rehearse`: one rank of a large layout, against what the planner says."""

import pytest
from support.harness import Command, layout, manyheads

from manyheads.config.loading import load_config
from manyheads.model import transformer
from manyheads.planner.rehearsal import rehearse_rank
from manyheads.ranks.layout import choose_layout


def test_a_rehearsal_passes_a_large_layout_and_shows_a_split_error():
    arguments = ("rehearse", "100b", *layout("tensor=8 pipeline=32 data=2 train.batch_tokens=8000"))
    outcome = manyheads(*arguments)
    assert [line.split()[1] for line in outcome.out.splitlines()] == ["15", "271", "511"]
    assert all(line.endswith("passed") for line in outcome.out.splitlines())
    assert "A checkpoint takes 821 GB" in outcome.err

    def lose_a_token():
        forward = transformer.Transformer.forward
        transformer.Transformer.forward = lambda *arguments, **options: forward(*arguments, **options)[1:]

    outcome = Command(*arguments, "--rank", 400, before=lose_a_token).finish()
    assert outcome.code == 1
    assert "the next stage expects" in outcome.err


@pytest.mark.parametrize(
    ("text", "rank"),
    [
        ("tensor=2 pipeline=2 data=64 expert=32 sequence=true virtual_stages=2 train.batch_tokens=500000", 255),
        ("tensor=4 data=64 expert=16 zero=3 shard_group=32 activation_gib=3 train.batch_tokens=500000", 0),
    ],
)
def test_a_rehearsed_rank_holds_and_sends_what_the_planner_says(text, rank):
    config = load_config("moe-1t", layout(f"model.encoder_layers=2 model.decoder_layers=2 {text}"))
    found = rehearse_rank(config, choose_layout(config, None, 256), rank)
    assert found.memory == pytest.approx(found.planned_memory, rel=0.15)
    assert found.traffic == pytest.approx(found.planned_traffic, rel=0.05)


def test_only_the_matrices_that_muon_finds_divided_are_planned_to_travel():
    text = "model.encoder_layers=2 model.decoder_layers=2 model.experts=8 data=4 expert=2 train.batch_tokens=8000"
    config = load_config("moe-1t", layout(text))
    found = rehearse_rank(config, choose_layout(config, None, 4), 1)
    assert found.traffic == pytest.approx(found.planned_traffic, rel=0.05)


LONG = "data.max_length=262144 model.max_positions=262144 train.micro_batch_tokens=262144 train.batch_tokens=1048576"


@pytest.mark.parametrize(
    ("text", "rank"),
    [
        ("context=16 data=4", 63),
        ("tensor=2 sequence=true context=8 pipeline=4 zero=2 zero_bubble=true model.kv_heads=4", 40),
        ("context=16 data=4 zero=3 activation_offload=true activation_gib=4", 0),
        ("context=16 data=4 activation_offload=true activation_checkpointing=true", 0),
    ],
)
def test_a_rehearsed_rank_of_long_examples_holds_and_sends_what_the_planner_says(text, rank):
    config = load_config("3b", layout(f"{LONG} model.encoder_layers=4 model.decoder_layers=4 {text}"))
    found = rehearse_rank(config, choose_layout(config, None, 64), rank)
    assert found.memory == pytest.approx(found.planned_memory, rel=0.15)
    assert found.traffic == pytest.approx(found.planned_traffic, rel=0.05)
