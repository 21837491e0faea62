"""`score --task`, on files of answers and of generated text."""

import json
from pathlib import Path

import pytest
from support.harness import manyheads, refused
from support.their_models import load
from support.toy_tasks import write_task

from manyheads import Translator


@pytest.mark.parametrize(
    ("task", "file", "least"),
    [
        ("question_answering", "test.json", {"exact_match": 40}),  # a word at random has under 10
        ("pair_classification", "test.tsv", {}),
        ("summarisation", "test.jsonl", {}),
        ("tagging", "test.conll", {}),
        ("parsing", "test.mrg", {}),
    ],
)
def test_score_gives_for_a_file_of_answers_what_evaluate_gave(task, file, least):
    config = write_task("task", task)
    manyheads(
        "run",
        config,
        f"train.steps={60 if least else 2}",
        "train.validate_every=0",
        "data.max_length=60",
        "average.last=1",
    )
    command = "translate" if task == "summarisation" else "predict"
    manyheads(command, "runs/small", f"--input=task/{file}", "--precision=fp32", "--output=answers")
    found = json.loads(manyheads("score", f"--task={task}", "--hyp=answers", f"--ref=task/{file}", "--json").out)
    assert found.items() <= json.loads(Path("runs/small/scores.json").read_text())["held-out"].items()
    assert all(found[name] > value for name, value in least.items())
    Path("answers").write_text("one\n")
    assert "answers has 1 lines, but" in refused("score", f"--task={task}", "--hyp=answers", f"--ref=task/{file}")
    if task == "summarisation":
        assert Translator("runs/small").translate(["a dog runs. a cat sleeps."])[0].count(".") < 2


def test_score_takes_a_plain_file_of_right_answers_and_refuses_flags_of_other_tasks():
    Path("answers").write_text("yes\t-0.1000\nno\t-0.2000\n")
    Path("right.txt").write_text("yes\nyes\n\n")
    command = ("score", "--hyp=answers", "--ref=right.txt")
    for task, name in {"classification": "accuracy", "summarisation": "rouge1", "question_answering": "f1"}.items():
        assert json.loads(manyheads(*command, f"--task={task}", "--json").out)[name] == 50
    assert "--ter is not for --task classification" in refused(*command, "--task=classification", "--ter")
    assert "--ref is not for" in refused(*command, "--task=language_modeling")
    assert "use manyheads evaluate" in refused(*command, "--task=masked_language_modeling")


def test_generated_text_is_scored_by_its_variety_and_by_another_model(imported):
    Path("texts").write_text("a b a b a b a\n\nthe dog\\nruns\n")
    theirs, ours = imported("gpt2")
    found = json.loads(manyheads("score", "--task=language_modeling", "--hyp=texts", f"--model={ours}", "--json").out)
    assert [found[key] for key in ("distinct_1", "distinct_2", "repetition")] == [50, 50, 50]
    model, tokenizer = load(theirs)
    ids = tokenizer(tokenizer.eos_token.join(["", "a b a b a b a", "the dog\nruns", ""]), return_tensors="pt").input_ids
    assert found["perplexity"] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)
