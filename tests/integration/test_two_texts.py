"""Question answering, pairs and summaries: against transformers and the public scorers, and `score --task`."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from rouge_score.rouge_scorer import RougeScorer
from support.harness import manyheads, refused
from support.their_models import load
from support.toy import inference, random_model
from support.toy_tasks import write_task
from torchmetrics.functional.text import squad

from manyheads import Predictor, Translator
from manyheads.config.schema import DataConfig, ScoreConfig
from manyheads.data.corpora.columns import alternatives
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.examples import Examples
from manyheads.data.loader.stream import MicroBatch
from manyheads.data.tokenizers.base import Frame
from manyheads.metrics.base import measure
from manyheads.model.losses.span import span_loss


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
    Path("asked.txt").write_text("".join(f"who?\t{each}\n" for each in contexts))
    for reading in ((), ("--format=text",)):
        answers = manyheads("predict", "run", "run", "--input=asked.txt", "--precision=fp32", *reading).out
        assert answers.splitlines() == expected
    assert "one tab between them" in refused("predict", "run", stdin="who?\n")


def test_an_adapter_brings_its_answering_head(imported):
    theirs, ours = imported("bert")
    task = (write_task("task", "question_answering"), "train.steps=2", "run_dir=run")
    manyheads("train", *task, f"train.init_from={ours}", "train.lora.rank=2")
    for target in ("huggingface", "peft"):
        manyheads("export", "run", f"--format={target}", f"--output={target}")
    merged, tokenizer = load("huggingface")
    adapted = peft.PeftModel.from_pretrained(type(merged).from_pretrained(theirs, config=merged.config), "peft")
    given = tokenizer("who?", "the dog runs", return_tensors="pt")
    torch.testing.assert_close(adapted(**given).start_logits, merged(**given).start_logits, atol=1e-4, rtol=0)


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
    (model, tokenizer), expected = load(name), []
    for at in range(0, 50, 10):
        ids = model.generate(**tokenizer(abstracts[at : at + 10], padding=True, return_tensors="pt"))
        expected += tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert not [(ours, theirs) for ours, theirs in zip(found, expected, strict=True) if ours.split() != theirs.split()]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_pair_has_transformers_tokens_and_types(imported, family):
    manyheads(
        "train", write_task("task", "pair_classification"), f"train.init_from={imported(family)[1]}", "train.steps=2"
    )
    manyheads("export", "runs/small", "--format=huggingface", "--output=out")
    model, tokenizer = load("out")
    best = model(**tokenizer("the dog runs", "a cat sleeps", return_tensors="pt")).logits[0].log_softmax(0).max(0)
    model.config.manyheads = None  # as a model that was trained elsewhere
    model.config.save_pretrained("out")
    assert "--task pair_classification" in manyheads("import", "out", "--output=single").out
    assert "does not suit --task tagging" in refused("import", "out", "--output=no", "--task=tagging")
    manyheads("import", "out", "--output=back", "--task=pair_classification")
    for name in ("runs/small", "back"):
        (found,) = Predictor(name, precision="fp32").predict(["the dog runs\ta cat sleeps"])
        assert found == (model.config.id2label[best.indices.item()], pytest.approx(best.values.item(), abs=1e-4))
    text = f"the dog{tokenizer.sep_token}a cat"  # one text has one type, whatever is in it
    best = model(**tokenizer(text, return_tensors="pt")).logits[0].log_softmax(0).max().item()
    assert Predictor("single", precision="fp32").predict([text])[0].score == pytest.approx(best, abs=1e-4)
    assert "Only the first" in manyheads("predict", "runs/small", stdin=f"{'dog ' * 40}\ta cat\n").err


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
    for lang, answer, right in [
        ("", "Собака спит", "собака бежит"),
        ("hi", "नमस्ते किताब", "नमस्ते कुतुब"),
        ("zh", "猫睡", "猫叫"),
    ]:
        assert measure(["rouge"], [answer], [[right]], lang, ScoreConfig())["rouge1"] == 50


def test_score_takes_a_plain_file_of_right_answers_and_refuses_flags_of_other_tasks():
    Path("answers").write_text("yes\t-0.1000\nno\t-0.2000\n")
    Path("right.txt").write_text("yes\nyes\n\n")
    command = ("score", "--hyp=answers", "--ref=right.txt")
    for task, name in {"classification": "accuracy", "summarisation": "rouge1", "question_answering": "f1"}.items():
        assert json.loads(manyheads(*command, f"--task={task}", "--json").out)[name] == 50
    assert "--ter is not for --task classification" in refused(*command, "--task=classification", "--ter")
    assert "--ref is not for" in refused(*command, "--task=language_modeling")
    assert "use manyheads evaluate" in refused(*command, "--task=masked_language_modeling")


@pytest.mark.parametrize(
    ("task", "name", "content", "rows"),
    [
        ("pair_classification", "a.tsv", "a b\tc\tyes\nd\te\t-\n", [("a b\tc", "yes"), ("d\te", "")]),
        ("pair_classification", "qnli.tsv", "index\tquestion\tsentence\tlabel\n0\ta\tb\tno\n", [("a\tb", "no")]),
        ("pair_classification", "a.csv", "Sentence A,Sentence B,Label\na,b,x\n,b,y\n", [("a\tb", "x"), ("", "y")]),
        ("classification", "a.csv", "text,category,is_duplicate\na,b,0\n", [("a", "b")]),
        ("summarisation", "a.csv", "Story,Headline\n\"['A.', 'B.']\",\"['C', 'D']\"\n", [("A. B.", "C", "D")]),
        (
            {"name": "summarisation", "lists": "sentences"},
            "a.jsonl",
            '{"text": "A", "tldr": ["C", "D"]}',
            [("A", "C D")],
        ),
        *(
            ("question_answering", "a.csv", f"question,context,answer,answer_start\r\nq,{cells}\r\n", [row])
            for cells, row in {
                "a b a,a,4.0": ("q\ta b a", "4", "a"),
                "a b a,\"['a', 'b a']\",[4 2]": ("q\ta b a", "4", "a", "b a"),
                '"a\r\nb\r\na",a,6': ("q\ta b a", "4", "a"),
                "a b,[],[]": ("q\ta b", ""),
            }.items()
        ),
    ],
)
def test_files_as_people_save_them(task, name, content, rows):
    Path(name).write_bytes(content.encode())
    (corpus,) = training_corpora(DataConfig.model_validate({"task": task, "train": [{"path": name}]}))
    assert [(given, *alternatives(right)) for given, right in corpus.rows()] == rows


def test_the_span_loss_is_berts_with_each_window_weighted_by_its_labels():
    model, _ = random_model(decoder_layers=0, labels=2)
    spans = [[*((0, n, n + 1) for n in range(size)), (0, 1, 2), (1, 2, 3)] for size in (4, 7)]
    examples, seen = Examples.from_labelled([([5] * (len(own) - 3), own) for own in spans], Frame()), []
    batch = inference(model).batch(MicroBatch(examples))
    found = model(replace(batch, loss=lambda output: seen.append(output.logits()) or span_loss(output, 0.1)))
    losses = (
        F.cross_entropy(x[:-2].T, torch.tensor([1, 2]), label_smoothing=0.1) * len(x) for x in seen[0].split([6, 9])
    )
    assert found.item() == pytest.approx(sum(losses).item())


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
