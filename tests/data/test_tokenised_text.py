"""Text that another tool has tokenised."""

import pytest
from sacremoses import MosesPunctNormalizer, MosesTokenizer

from manyheads.data.corpora.text import read_lines, single_spaced
from manyheads.data.corpora.tokenised import warn_if_tokenised, whatever_the_tokens

pytestmark = pytest.mark.quick


RAW = "Don’t say “no” & go: it's well-known, Mr. Li (1,5%)."  # noqa: RUF001


@pytest.mark.parametrize(
    ("raw", "copy"),
    [
        (RAW, MosesTokenizer("en").tokenize(RAW, return_str=True, aggressive_dash_splits=True)),
        (RAW, MosesTokenizer("en").tokenize(MosesPunctNormalizer().normalize(RAW.lower()), return_str=True)),
        ('I can say "don\'t".', "I can say `` do n't '' ."),
        ("The baker sees it.", "The bak@@ er sees it ."),
        ("The baker sees it.", "▁The ▁bak er ▁sees ▁it ."),
        ("The baker sees it.", "the bak ##er sees it ."),
        ("我们去公园。", "我们 去 公园 。"),
    ],
)
def test_a_tokenised_copy_is_the_same_sentence(raw, copy):
    assert whatever_the_tokens(raw) == whatever_the_tokens(copy)


@pytest.mark.parametrize(("one", "other"), [("Go.", "Go!"), ("1 23", "12 3"), ("a part", "apart")])
def test_other_sentences_stay_apart(one, other):
    assert whatever_the_tokens(one) != whatever_the_tokens(other)


@pytest.mark.parametrize("lang", ["en", "de", "fr"])
def test_real_text_passes_and_moses_copy_of_it_does_not(public_data, lang, caplog):
    pair = "en-fr" if lang == "fr" else "en-de"
    lines = [single_spaced(line) for line in read_lines(public_data / f"newstest/newstest2014.{pair}.{lang}.gz")][:300]
    warn_if_tokenised(lines, "it", "")
    assert not caplog.text
    tokenizer = MosesTokenizer(lang)
    copies = [tokenizer.tokenize(line, return_str=True) for line in lines]
    warn_if_tokenised(copies, "it", "")
    assert "it looks tokenised" in caplog.text
    assert [*map(whatever_the_tokens, copies)] == [*map(whatever_the_tokens, lines)]
