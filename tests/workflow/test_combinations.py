"""What combines with what. The manual's table is made by the same functions, and its build holds it to them."""

import pytest

from manyheads.workflow.combinations import FEATURES, refusal

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_is_accepted_by_itself(feature):
    assert refusal(FEATURES[feature]) is None


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.positions=rotary model.d_k=7 model.d_v=8", "model.d_k=7 must be even"),
        ("model.positions=words", "set model.word_positions=true"),
        ("model.sinusoids=fairseq model.d_model=3 model.heads=1", "needs an even model.d_model"),
        ("model.reversible=true", "needs model.norm=pre"),
        ("model.experts=2 model.experts_per_token=3", "is over model.experts=2"),
        ("model.attention=performer model.positions=examples.alibi:Alibi", "takes no model.positions=examples.alibi"),
        ("model.attention=reformer model.kv_heads=2", "makes keys of its queries"),
        ("optimizer=schedule_free train.sparsity.share=0.5 train.sparsity.end=9", "an average of them"),
        ("train.loss=span", "is not for task=translation"),
        ("parallel.pipeline=2 parallel.zero=3", "a pipeline needs parallel.zero=1"),
    ],
)
def test_a_part_refuses_what_it_cannot_work_with(overrides, words):
    assert words in refusal(overrides.split())
