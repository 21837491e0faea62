"""SQuAD's scores and ROUGE, against the public scorers."""

import gzip
import json
from pathlib import Path

import pytest
from rouge_score.rouge_scorer import RougeScorer
from support.harness import manyheads
from torchmetrics.functional.text import squad

from manyheads.config.score import ScoreConfig
from manyheads.metrics.base import measure


def test_squads_scores_are_those_of_torchmetrics():
    answers = ["The Denver Broncos!", "a  b b c", "", "an", "U.S. (1990)", "Zoë's"]
    references = [["denver broncos", "b c c", "x", "the", "US", "zoës"], ["", "b", "", "", "in 1990 the US", ""]]
    rows = [(answer, [*filter(None, right)]) for answer, *right in zip(answers, *references, strict=True)]
    found = measure(["squad"], answers, references, "", ScoreConfig())
    theirs = squad(
        [{"id": str(number), "prediction_text": answer} for number, (answer, _) in enumerate(rows)],
        [{"id": str(number), "answers": {"text": right}} for number, (_, right) in enumerate(rows)],
    )
    assert [found["f1"], found["exact_match"]] == pytest.approx([theirs["f1"].item(), theirs["exact_match"].item()])


def test_rouge_takes_the_nearest_summary_and_reads_other_scripts(public_data):
    path = public_data / "scitldr/dev.jsonl.gz"
    papers = list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))
    Path("firsts").write_text("".join(" ".join(each["source"][0].split()) + "\n" for each in papers))
    found = json.loads(manyheads("score", "--task=summarisation", "--hyp=firsts", f"--ref={path}", "--json").out)
    scorer = RougeScorer(["rouge2"], use_stemmer=True)
    best = [
        max(scorer.score(right, each["source"][0])["rouge2"].fmeasure for right in each["target"]) for each in papers
    ]
    assert found["rouge2"] == pytest.approx(100 * sum(best) / len(best))
    for lang, answer, right in [
        ("", "Собака спит", "собака бежит"),
        ("hi", "नमस्ते किताब", "नमस्ते कुतुब"),
        ("zh", "猫睡", "猫叫"),
    ]:
        assert measure(["rouge"], [answer], [[right]], lang, ScoreConfig())["rouge1"] == 50
