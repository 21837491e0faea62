"""Question answering, pairs and summaries, against transformers."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from support.harness import manyheads, refused
from support.their_models import load
from support.toy import inference, random_model
from support.toy_tasks import write_task

from manyheads import Predictor, Translator
from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.columns import alternatives
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.examples import Examples
from manyheads.data.loader.stream import MicroBatch
from manyheads.data.tokenizers.base import Frame
from manyheads.model.losses.span import span_loss


@torch.no_grad()
def their_answer(model, tokenizer, question, context, length, overlap):
    """The best span of at most 30 tokens in any window, by trying each."""
    options = {"max_length": length, "stride": overlap, "truncation": "only_second", "return_overflowing_tokens": True}
    windows = tokenizer(question, context, return_offsets_mapping=True, **options)
    spans = []
    for number, offsets in enumerate(windows.pop("offset_mapping")):
        found = model(**{key: torch.tensor([windows[key][number]]) for key in tokenizer.model_input_names})
        starts = found.start_logits[0].tolist()
        ends = found.end_logits[0].tolist()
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
    rows = [[" ".join(text.split()) for text in row] for row in rows[::4][:50]]
    (model, tokenizer) = load(name)
    found = Predictor("model", precision="fp32").predict(list(map("\t".join, rows)))
    assert [each.text for each in found] == [their_answer(model, tokenizer, *row, 512, 128) for row in rows]


@pytest.mark.hub
def test_bart_summarises_50_abstracts_as_in_transformers(public_data):
    """By its own beam, lengths and ban on repeats."""
    manyheads("import", name := "facebook/bart-large-cnn", "--output=model")
    papers = map(json.loads, gzip.decompress((public_data / "scitldr/dev.jsonl.gz").read_bytes()).splitlines()[:50])
    abstracts = [" ".join(" ".join(each["source"]).split()) for each in papers]
    found = Translator("model", precision="fp32").translate(abstracts, batch_size=10)
    (model, tokenizer) = load(name)
    expected = []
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
    (corpus,) = training_corpora(DataSpec.model_validate({"task": task, "train": [{"path": name}]}))
    assert [(given, *alternatives(right)) for given, right in corpus.rows()] == rows


def test_the_span_loss_is_berts_with_each_window_weighted_by_its_labels():
    model, _ = random_model(decoder_layers=0, labels=2)
    spans = [[*((0, n, n + 1) for n in range(size)), (0, 1, 2), (1, 2, 3)] for size in (4, 7)]
    examples = Examples.from_labelled([([5] * (len(own) - 3), own) for own in spans], Frame())
    seen = []
    batch = inference(model).batch(MicroBatch(examples))
    found = model(replace(batch, loss=lambda output: seen.append(output.logits()) or span_loss(output, 0.1)))
    losses = (
        F.cross_entropy(x[:-2].T, torch.tensor([1, 2]), label_smoothing=0.1) * len(x) for x in seen[0].split([6, 9])
    )
    assert found.item() == pytest.approx(sum(losses).item())


def test_an_answer_that_is_not_at_its_offset_is_named():
    config = write_task("task", "question_answering")
    Path("task/train.json").write_text(
        Path("task/train.json").read_text().replace('"answer_start": ', '"answer_start": 1', 1)
    )
    assert "train.json, paragraph 1, question 1: the context does not have" in refused("prepare", config)
