"""The utility by which minimum Bayes risk decoding chooses."""

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from manyheads.decoding.mbr import mean_chrf

pytestmark = pytest.mark.quick


@given(st.lists(st.text("abc d", max_size=12), min_size=1, max_size=5))
def test_the_utility_of_mbr_is_sacrebleus_chrf(texts):
    expected = [np.mean([sacrebleu.sentence_chrf(one, [other]).score for other in texts]) for one in texts]
    np.testing.assert_allclose(mean_chrf(texts), expected, atol=1e-6)
