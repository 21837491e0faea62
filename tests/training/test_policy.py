"""The loop's decisions, without a loop."""

import pytest

from manyheads.checkpoint.progress import Progress, Validation
from manyheads.config.loading import load_config
from manyheads.training.policy import LoopPolicy, Requests, Saving

pytestmark = pytest.mark.quick

SETTINGS = "steps=25 checkpoint_every=10 validate_every=8 log_every=4 layer_norms_every=6 max_skipped_steps=3"


def policy_with(*more):
    return LoopPolicy(load_config("base", [f"train.{setting}" for setting in (*SETTINGS.split(), *more)]))


def progress_at(step, **more):
    return Progress(data_fingerprint="", step=step, **more)


def steps_where(holds):
    return [step for step in range(1, 26) if holds(step)]


def test_the_last_step_is_always_logged_validated_and_saved():
    policy = policy_with()
    assert steps_where(policy.logs) == [4, 6, 8, 12, 16, 18, 20, 24, 25]
    assert steps_where(policy.validates) == [8, 16, 24, 25]
    assert steps_where(lambda step: policy.saving(progress_at(step), Requests()).saves) == [10, 20, 25]


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        (Requests(), Saving(False, False, False, False)),
        (Requests(save_by_clock=True), Saving(True, True, False, False)),
        (Requests(save_to_resume=True), Saving(True, False, False, False)),
        (Requests(stop=True), Saving(True, False, False, True)),
        (Requests(data_failed=True), Saving(True, False, False, True)),
    ],
)
def test_a_request_saves_and_only_the_clocks_counts_for_the_average(requests, expected):
    assert policy_with().saving(progress_at(7), requests) == expected


def test_a_run_that_is_diverging_saves_only_when_it_must():
    policy = policy_with()
    assert policy.saving(progress_at(10, skipped_in_a_row=1), Requests()).is_a_way_back
    sick = progress_at(10, skipped_in_a_row=2)
    assert not policy.saving(sick, Requests()).saves
    assert policy.saving(sick, Requests(stop=True)) == Saving(True, True, False, True)
    assert policy.saving(progress_at(7), Requests(), has_rolled_back=True).saves


def test_the_best_validation_so_far_is_saved():
    policy = policy_with("best_by=loss")
    first = Validation(step=8, loss=2.0)
    for loss, saves in [(1.0, True), (3.0, False)]:
        progress = progress_at(16, validations=[first, Validation(step=16, loss=loss)])
        assert policy.saving(progress, Requests()).saves == saves


def test_a_run_rolls_back_only_once_it_has_diverged_and_while_it_may():
    diverged = progress_at(7, skipped_in_a_row=3)
    assert not policy_with("rollbacks=1").rolls_back(progress_at(7, skipped_in_a_row=2))
    assert policy_with("rollbacks=1").rolls_back(diverged)
    assert policy_with().has_diverged(diverged)
    assert not policy_with().rolls_back(diverged)
