"""Scores against scikit-learn, seqeval and PYEVALB."""

import gzip
import random
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk import Tree
from PYEVALB import parser, scorer
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn

from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.trees import bracketed, read_trees
from manyheads.metrics.brackets import bracket_scores
from manyheads.metrics.labels import label_scores, tagging_scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("bcde")), min_size=1))
def test_label_scores_are_scikit_learns(pairs):
    found, wanted = zip(*pairs, strict=True)
    means = sklearn.precision_recall_fscore_support(wanted, found, average="macro", zero_division=0)[:3]
    scores = label_scores(found, wanted)
    assert [scores[name] / 100 for name in ("accuracy", "precision", "recall", "f1")] == pytest.approx(
        [sklearn.accuracy_score(wanted, found), *means]
    )


@pytest.mark.parametrize("marks", ["BI", "BIES"])
@pytest.mark.parametrize("seed", range(5))
def test_span_scores_are_seqevals_even_for_ill_formed_tags(marks, seed):
    rng = random.Random(seed)
    tags = ["O", *(f"{mark}-{kind}" for mark in marks for kind in ("PER", "creative-work"))]
    wanted = [rng.choices(tags, k=rng.randint(1, 9)) for _ in range(60)]
    found = [[tag if rng.random() < 0.8 else rng.choice(tags) for tag in sentence] for sentence in wanted]
    scores = tagging_scores(found, wanted)
    for name in ("precision", "recall", "f1"):
        assert scores[f"span_{name}"] / 100 == pytest.approx(getattr(seqeval, f"{name}_score")(wanted, found))
    assert scores["accuracy"] / 100 == pytest.approx(seqeval.accuracy_score(wanted, found))


def test_tags_that_mark_no_spans_have_no_span_scores():
    assert "span_f1" not in tagging_scores([["S", "-LRB-"]], [["S", "IN"]])
    assert tagging_scores([["B-X", "I-X", "I-X"]], [["B-X", "M-X", "E-X"]])["span_f1"] == 100


def linear(trees):
    Path("t.mrg").write_text("\n".join(trees))
    return [row for _, row in read_trees(Input(Path("t.mrg")), None)]


def scores_of(found, wanted):
    return bracket_scores(*([symbols.split() for _, symbols in linear(trees)] for trees in (found, wanted)))


def test_evalbs_conventions():
    wanted = "( (S (NP-SBJ-1 (NP (NN a))) (, ,) (VP (VB b) (PRT (RP c)) (NP (-NONE- *))) (PRN (: --)) (. .)))"
    same = "(TOP (S (NP (NP (NN a) (, ,))) (VP (VB b) (ADVP (RB c)) (NN --) (. .))))"
    scores = scores_of([same], [wanted])
    assert (scores["f1"], scores["exact_match"], scores["tag_accuracy"]) == (100, 100, pytest.approx(200 / 3))
    scores = scores_of([same.replace("(NP (NP (NN a) (, ,)))", "(NP (NN a) (, ,))")], [wanted])
    assert (scores["precision"], scores["recall"]) == (100, 80)  # a bracket that is there twice counts twice


def as_collins_parameters_leave(tree):
    """PYEVALB has no parameter file, so its trees lose here what evalb would delete."""
    if isinstance(tree[0], str):
        return None if tree.label() in ("-NONE-", ",", ":", "``", "''", ".") else tree
    children = list(filter(None, map(as_collins_parameters_leave, tree)))
    return Tree(re.sub("[-=|].*", "", tree.label()).replace("PRT", "ADVP"), children) if children else None


def spoilt(tree, rng):
    if isinstance(tree[0], str):
        return [tree]
    children = [part for child in tree for part in spoilt(child, rng)]
    if len(children) > 2 and rng.random() < 0.3:
        children[:2] = [Tree("NP", children[:2])]
    return children if rng.random() < 0.15 else [Tree("ADVP" if rng.random() < 0.1 else tree.label(), children)]


def test_bracket_scores_on_the_treebank_are_pyevalbs(public_data):
    lines = gzip.decompress((public_data / "ptb-sample/wsj-sample.trees.gz").read_bytes()).decode()
    rng = random.Random(0)
    pairs = []
    counts = []
    for wanted in (Tree.fromstring(line)[0] for line in lines.splitlines()[:400]):
        pair = (Tree("X", spoilt(wanted, rng)), wanted)
        found, right = (parser.create_from_bracket_string(as_collins_parameters_leave(t).pformat(9999)) for t in pair)
        # It matches brackets as sets, where evalb counts a repeated one each time.
        if all(len(set(tree.non_terminal_labels)) == len(tree.non_terminal_labels) for tree in (found, right)):
            result = scorer.Scorer().score_trees(right, found)
            counts.append((result.matched_brackets, result.test_brackets, result.gold_brackets))
            pairs.append([tree.pformat(9999) for tree in pair])
    matched, found, wanted = map(sum, zip(*counts, strict=True))
    scores = scores_of(*zip(*pairs, strict=True))
    assert len(pairs) > 200 and 50 < scores["f1"] < 90
    assert (scores["precision"], scores["recall"]) == pytest.approx((100 * matched / found, 100 * matched / wanted))


def test_a_treebank_survives_its_linear_form(public_data):
    one_a_line, indented = (
        [row for _, row in read_trees(Input(public_data / "ptb-sample" / name), None)]
        for name in ("wsj-sample.trees.gz", "wsj_0003.mrg.gz")
    )
    assert len(one_a_line) == 3914
    assert indented == one_a_line[3:33]
    assert linear(bracketed(words.split(), symbols.split()) for words, symbols in one_a_line) == one_a_line
