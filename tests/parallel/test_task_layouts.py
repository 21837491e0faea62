"""The promises of test_layouts.py, for the other tasks. Each takes a share of the layouts, or all."""

from pathlib import Path

import pytest
from support.harness import Command, assert_follows, assert_same_state, at_step, layout, manyheads, metric, term_at
from support.layouts import LAYOUTS, assert_copies_are_identical, note_fragments
from support.toy_tasks import SUFFIXES

from manyheads.config.loading import load_config
from manyheads.workflow.verify import TOLERANCES

RUN = Path("runs/small")
SHORT = ("train.steps=3", "train.samples=0", "decode.max_extra_tokens=4")
SPARSE = layout(
    "model.window=3 model.global_tokens=1 model.random_blocks=1 model.block_size=4 model.positions=relative"
)


def pytest_generate_tests(metafunc):
    if "precision" in metafunc.fixturenames:
        every = metafunc.config.getoption("--every-layout")
        cases = [
            (task, *case)
            for place, task in enumerate(SUFFIXES)
            for number, case in enumerate(LAYOUTS)
            if every or number % len(SUFFIXES) == place
        ]
        metafunc.parametrize(("task", "precision", "text"), cases)


@pytest.fixture
def alone(prepared_task, made_once):
    """A task's config, and its run on one process with some overrides."""

    def run(task, *overrides):
        config = prepared_task(task)
        key = ("alone", task, overrides)
        return config, made_once(key, lambda folder: manyheads("train", config, f"run_dir={folder}", *overrides))

    return run


def assert_same_score(task, expected):
    tag = f"valid/{next(iter(load_config('base', [f'task={task}']).scores))}"
    assert metric(RUN, tag)[3] == pytest.approx(metric(expected, tag)[3], rel=1e-4)


def test_a_layout_follows_one_process(alone, task, precision, text):
    same = (*SHORT, f"train.precision={precision}")
    config, expected = alone(task, *same)
    manyheads("train", config, *same, *layout(text), before=at_step(note_fragments))
    assert_follows(RUN, expected, *TOLERANCES[precision])
    assert_copies_are_identical(layout(text), stages_share="modeling" in task)
    if precision == "fp32":
        assert_same_score(task, expected)


@pytest.mark.parametrize("task", ["language_modeling", "tagging", "parsing"])
def test_a_sparse_run_moves_from_a_split_model_to_zero_3(alone, task):
    config, expected = alone(task, *SHORT, *SPARSE)
    manyheads("train", config, *SHORT, *SPARSE, *layout("tensor=2 pipeline=2 train.steps=2 train.validate_every=0"))
    manyheads("train", config, *SHORT, *SPARSE, *layout("data=2 zero=3"))
    assert_follows(RUN, expected)
    assert_same_score(task, expected)


@pytest.mark.parametrize("task", SUFFIXES)
def test_a_stopped_run_resumes_bit_for_bit(alone, task):
    settings = (
        *SHORT,
        "train.precision=fp32",
        *["data.subword_dropout=0.1"] * (task not in ("language_modeling", "question_answering")),
    )
    config, expected = alone(task, *settings)
    assert Command("train", config, *settings, before=term_at(2)).finish().code == 143
    manyheads("train", config, *settings)
    assert_same_state(RUN, expected)


@pytest.mark.parametrize("text", ["tensor=2 pipeline=2 data=2", "data=2 zero=3"])
def test_fp16_overflows_no_sooner_on_more_data_ranks(alone, text):
    """This seed comes within a factor of two of overflow at step 7. A ReLU would amplify the rounding of ten steps."""
    same = ("seed=2", *layout("train.precision=fp16 train.steps=10 train.samples=0 model.activation=gelu"))
    config, expected = alone("classification", *same)
    manyheads("train", config, *same, *layout(text))
    assert metric(RUN, "train/loss_scale") == metric(expected, "train/loss_scale")
    assert_follows(RUN, expected, *TOLERANCES["fp16"])
