"""Question answering, pairs and summaries: against transformers and the public scorers, and `score --task`."""

import gzip
import json
from pathlib import Path

import pytest
import torch
from rouge_score.rouge_scorer import RougeScorer
from support.harness import manyheads, refused
from support.parity import generated
from support.their_models import load
from support.toy_tasks import write_task
from torchmetrics.functional.text import squad

from manyheads import Predictor, Translator
from manyheads.config.schema import ScoreConfig
from manyheads.metrics.base import measure


@torch.no_grad()
def their_answer(model, tokenizer, question, context, length, overlap):
    """The best span of at most 30 tokens in any window, by trying each."""
    options = {"max_length": length, "stride": overlap, "truncation": "only_second", "return_overflowing_tokens": True}
    windows, spans = tokenizer(question, context, return_offsets_mapping=True, **options), []
    for number, offsets in enumerate(windows.pop("offset_mapping")):
        found = model(**{key: torch.tensor([windows[key][number]]) for key in tokenizer.model_input_names})
        starts, ends = found.start_logits[0].tolist(), found.end_logits[0].tolist()
        own = [at for at, side in enumerate(windows.sequence_ids(number)) if side == 1]
        spans += [(starts[a] + ends[b], offsets[a][0], offsets[b][1]) for a in own for b in own if 0 <= b - a < 30]
    return context[slice(*max(spans)[1:])].strip()


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_answers_over_windows_are_transformers(imported, family):
    task = ("task={name: question_answering, overlap: 4}", "data.max_length=26", "train.steps=3", "run_dir=run")
    manyheads("train", write_task("task", "question_answering"), f"train.init_from={imported(family)[1]}", *task)
    manyheads("export", "run", "--format=huggingface", "--output=out")
    model, tokenizer = load("out")
    assert type(model).__name__.endswith("ForQuestionAnswering")
    contexts = [each["context"] for each in json.loads(Path("task/test.json").read_text())["data"][0]["paragraphs"]]
    contexts = [" ".join(" ".join(contexts[at : at + 2]).split()) for at in range(6)]
    expected = [their_answer(model, tokenizer, "who?", each, 26, 4) for each in contexts]
    manyheads("import", "out", "--output=back")
    for name in ("run", "back"):
        found = Predictor(name, precision="fp32").predict([*(f"who?\t{each}" for each in contexts), ""])
        assert [each.text for each in found] == [*expected, ""]
    assert "one tab between them" in refused("predict", "run", stdin="who?\n")


@pytest.mark.hub
def test_distilbert_answers_50_questions_as_in_transformers(public_data):
    manyheads("import", name := "distilbert/distilbert-base-cased-distilled-squad", "--output=model")
    articles = json.loads(gzip.decompress((public_data / "xquad/xquad.en.json.gz").read_bytes()))["data"]
    rows = [(each["qas"][0]["question"], each["context"]) for article in articles for each in article["paragraphs"]]
    rows, (model, tokenizer) = [[" ".join(text.split()) for text in row] for row in rows[::4][:50]], load(name)
    found = Predictor("model", precision="fp32").predict(list(map("\t".join, rows)))
    assert [each.text for each in found] == [their_answer(model, tokenizer, *row, 512, 128) for row in rows]


@pytest.mark.hub
def test_bart_summarises_50_abstracts_as_in_transformers(public_data):
    """By its own beam, lengths and ban on repeats."""
    manyheads("import", name := "facebook/bart-large-cnn", "--output=model")
    papers = map(json.loads, gzip.decompress((public_data / "scitldr/dev.jsonl.gz").read_bytes()).splitlines()[:50])
    abstracts = [" ".join(" ".join(each["source"]).split()) for each in papers]
    found = Translator("model", precision="fp32").translate(abstracts, batch_size=10)
    assert found == generated(*load(name), abstracts)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_pair_has_transformers_tokens_and_types(imported, family):
    manyheads(
        "train", write_task("task", "pair_classification"), f"train.init_from={imported(family)[1]}", "train.steps=2"
    )
    manyheads("export", "runs/small", "--format=huggingface", "--output=out")
    model, tokenizer = load("out")
    best = model(**tokenizer("the dog runs", "a cat sleeps", return_tensors="pt")).logits[0].log_softmax(0).max(0)
    (found,) = Predictor("runs/small", precision="fp32").predict(["the dog runs\ta cat sleeps"])
    assert found == (model.config.id2label[best.indices.item()], pytest.approx(best.values.item(), abs=1e-4))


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
    assert measure(["rouge"], ["Собака спит"], [["собака бежит"]], "ru", ScoreConfig())["rouge1"] == 50


def test_generated_text_is_scored_by_its_variety_and_by_another_model(imported):
    Path("texts").write_text("a b a b a b a\n\nthe dog\\nruns\n")
    theirs, ours = imported("gpt2")
    found = json.loads(manyheads("score", "--task=language_modeling", "--hyp=texts", f"--model={ours}", "--json").out)
    assert [found[key] for key in ("distinct_1", "distinct_2", "repetition")] == [50, 50, 50]
    model, tokenizer = load(theirs)
    ids = tokenizer(tokenizer.eos_token.join(["", "a b a b a b a", "the dog\nruns", ""]), return_tensors="pt").input_ids
    assert found["perplexity"] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)


def test_an_answer_that_is_not_at_its_offset_is_named():
    config = write_task("task", "question_answering")
    Path("task/train.json").write_text(
        Path("task/train.json").read_text().replace('"answer_start": ', '"answer_start": 1', 1)
    )
    assert "train.json, paragraph 1, question 1: the context does not have" in refused("prepare", config)
