"""What the languages of a corpus decide by default, and what contradicts them."""

import lzma
from pathlib import Path

import pytest
from support.harness import (
    manyheads,
    pairs_in,
    refused,
    stored_pairs,
)

from manyheads import Translator, UserError
from manyheads.data.corpora.languages import code_for
from manyheads.data.manifest import Manifest


def test_a_corpus_that_runs_the_other_way_is_refused_unless_that_is_meant(project):
    Path("corpus.de-en.tsv").write_text("".join(f"{target}\t{source}\n" for source, target in pairs_in("train")))
    corpus = "data.train={path: corpus.de-en.tsv}"
    assert "should run from en to de, but its text runs the other way" in refused("prepare", project, corpus)
    assert "data.test.held-out" in refused("prepare", project, "data.test.held-out={source: test.de, target: test.en}")
    manyheads("prepare", project, corpus, "data.train.columns=[2, 1]")
    assert sorted(stored_pairs()) == sorted(pairs_in("train"))
    manyheads("prepare", project, corpus, "data.check_languages=false", "data.dir=meant")


def test_the_vocabulary_and_the_ratio_are_fitted_to_japanese(project, public_data):
    with lzma.open(public_data / "kyoto/train.tsv.xz", "rt") as file:
        Path("kyoto.tsv").write_text("".join(line for _, line in zip(range(4000), file, strict=False)))
    corpus = ("data.train={path: kyoto.tsv}", "data.source_lang=ja", "data.target_lang=en", "data.vocab_size=3000")
    command = ("prepare", project, *corpus, "data.valid=null", "data.test=null")
    manyheads(*command)
    manyheads(*command, "data.dir=earlier", "data.character_coverage=1", "data.length_ratio=1")
    fitted, earlier = (Manifest.of(Path(folder)) for folder in ("data", "earlier"))
    assert fitted.target_tokens / fitted.examples < 0.85 * earlier.target_tokens / earlier.examples
    assert fitted.dropped["ratio"] < earlier.dropped["ratio"] / 2


@pytest.mark.parametrize(
    ("lang", "code"),
    [
        ("ko", "kor_Hang"),
        ("no", "nob_Latn"),
        ("ps", "pbt_Arab"),
        ("qu", "quy_Latn"),
        ("zh-TW", "zho_Hant"),
        ("zh", "zho_Hans"),
    ],
)
def test_usual_codes_find_nllbs(lang, code):
    from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

    assert code_for(lang, FAIRSEQ_LANGUAGE_CODES, "language") == code


def test_traditional_chinese_is_not_taken_for_simplified(imported):
    with pytest.raises(UserError, match=r"no language for zh-TW.* are zh_CN"):
        Translator(imported("mbart50")[1], source_lang="en", target_lang="zh-TW")
