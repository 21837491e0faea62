"""Scores of single sentences, against sacreBLEU's own functions for one sentence."""

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from manyheads.config.choice import RewardChoice
from manyheads.config.score import ScoreConfig
from manyheads.metrics.rewards import Rewards
from manyheads.metrics.sentence_chrf import sentence_chrf

pytestmark = pytest.mark.quick

_TEXT = st.text("ab ä\t日😀", max_size=14)


@given(st.lists(st.tuples(_TEXT, _TEXT), min_size=1, max_size=6))
def test_chrf_of_many_sentences_at_once(pairs):
    expected = [sacrebleu.sentence_chrf(answer, [reference]).score for answer, reference in pairs]
    assert sentence_chrf(*zip(*pairs, strict=True)).tolist() == pytest.approx(expected, abs=1e-9)


def test_a_reward_is_a_weighted_sum_in_which_the_wrong_language_counts_against():
    reference = "Der kleine Hund läuft über die grüne Wiese und bellt."
    outputs = ["Der kleine Hund läuft", "The little dog is running across the green meadow and barking.", ""]
    choices = [RewardChoice(name="bleu", weight=2), RewardChoice(name="wrong_language", weight=0.5)]
    total, _ = Rewards(choices, "de", ScoreConfig())(["A dog."] * 3, outputs, [reference] * 3)
    bleus = [sacrebleu.sentence_bleu(output, [reference]).score for output in outputs]
    assert bleus[0] > 0
    assert total.tolist() == pytest.approx([2 * bleus[0], 2 * bleus[1] - 50, 0])
