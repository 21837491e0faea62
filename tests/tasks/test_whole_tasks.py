"""Each task from its files to its scores and answers, by the commands."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from nltk import Tree
from support import reference
from support.harness import checkpoints, layout, manyheads, metric, refused, tensors
from support.toy_tasks import label_of, sentences, tags_of, write_task

from manyheads import Predictor, Translator, UserError
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.data.loader.stream import MicroBatch
from manyheads.data.tokenizers.base import EOS
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.model.batch import Batch
from manyheads.model.inference import Decoding
from manyheads.parallel.grid import Grid
from manyheads.tasks.trained import load_trained

LEARNING = layout(
    "train.steps=120 train.batch_tokens=400 train.micro_batch_tokens=400 train.validate_every=120 train.log_every=40 "
    "train.checkpoint_every=0 model.dropout=0 model.positions=rotary optimizer.lr=0.01 optimizer.schedule=linear"
)


@pytest.fixture
def learnt(made_once):
    def run(task):
        def make(folder):
            manyheads("run", write_task(folder, task), f"run_dir={folder}/run", *LEARNING)

        return made_once(("learnt", task), make) / "run"

    return run


def scores_of(run):
    return json.loads((run / "scores.json").read_text())["held-out"]


def uncached(run, source, target):
    folder = ModelFolder(run / "model")
    weights = {name: torch.from_numpy(values) for name, values in tensors(folder.path).items()}
    return reference.logits(weights, folder.card.model, source, target).log_softmax(-1)


def test_classification(learnt):
    run = learnt("classification")
    texts = sentences("test")
    labels = manyheads(
        "predict", run, "--input", run.parent / "test.csv", "--tensor=2", "--data=2", "--precision=fp32"
    ).out.splitlines()
    accuracy = 100 * np.mean([label == label_of(text) for label, text in zip(labels, texts, strict=True)])
    assert scores_of(run)["accuracy"] == pytest.approx(accuracy) and accuracy > 90
    assert (run / "predictions/held-out.txt").read_text().splitlines() == labels
    first, blank, _ = manyheads(
        "predict", run, "--scores", "--precision=fp32", stdin=f"{texts[0]}\n \n{'long ' * 99}"
    ).out.splitlines()
    (ids,) = SentencePiece(run / "model/tokenizer.model").encode(texts[:1])
    assert first == f"{labels[0]}\t{uncached(run, ids, [(0, 0, len(ids) + 1)]).max():.4f}"
    assert blank == "\t0.0000"
    assert "accuracy on held-out" in manyheads("status", run).out
    assert "use manyheads predict" in refused("translate", run)
    assert "only translation models" in refused("export", run, "--format=ctranslate2", "--output=out")
    with pytest.raises(UserError, match="Predictor"):
        Translator(run)


def test_tagging(learnt):
    run = learnt("tagging")
    long = " ".join(sentences("test"))
    assert scores_of(run)["span_f1"] > 95
    short, blank, whole, odd = Predictor(run).predict(["the dog sees a big cat", "", long, f"\u200b {'xyz' * 40} 猫"])
    assert (short.text, blank.text, len(odd.text.split())) == ("B-NP I-NP O B-NP I-NP I-NP", "", 3)
    assert np.mean([a == b for a, b in zip(whole.text.split(), tags_of(long.split()), strict=True)]) > 0.85
    Path("test.txt").write_text((run.parent / "test.conll").read_text())
    predicted = manyheads("predict", run, "--input=test.txt", "--pipeline=2", "--precision=fp32").out
    assert predicted == (run / "predictions/held-out.txt").read_text()


def test_masked_language_modeling_and_fine_tuning_from_it(learnt):
    run = learnt("masked_language_modeling")
    assert scores_of(run)["perplexity"] < 40
    filled, plain, blank = manyheads("predict", run, stdin="the dog has seen <mask> cat!\nno mask\n\n").out.splitlines()
    assert (filled.replace(" a ", " the "), plain, blank) == ("the dog has seen the cat!", "no mask", "")

    start = [f"train.init_from={run}", "train.steps=2", "train.freeze=[encoder]"]
    manyheads("train", write_task("tags", "tagging"), *start, "parallel.pipeline=2")
    before = tensors(run / "model")
    after = tensors(checkpoints(Path("runs/small"))[-1])
    assert set(after) - set(before) == {"embeddings.labels.weight"}
    assert all((after[name] == before[name]).all() for name in before if name.startswith("encoder"))
    manyheads("train", write_task("trees", "parsing"), *start, "run_dir=parser", "train.validate_every=0")
    shape = ModelFolder.find(Path("parser")).card.model
    assert (shape.encoder_layers, shape.decoder_layers) == (4, 2)
    assert "no layers that task=language_modeling could use" in refused(
        "train", write_task("text", "language_modeling"), *start, "run_dir=other"
    )


def test_a_head_is_kept_only_for_the_same_labels(learnt):
    run = learnt("classification")
    config = write_task(".", "classification")
    start = [f"train.init_from={run}", "train.steps=1", "optimizer.lr=1e-9", "train.validate_every=1"]
    manyheads("train", config, *start, "run_dir=same")
    manyheads(
        "train",
        config,
        *start,
        "run_dir=other",
        "data.dir=other/data",
        "data.labels=[plain, place, 'perfect, with has']",
    )
    assert metric(Path("same"), "valid/loss")[1] == pytest.approx(metric(run, "valid/loss")[120], rel=1e-3)
    heads = [tensors(checkpoints(Path(name))[-1])["embeddings.labels.weight"] for name in ("same", "other")]
    assert not np.allclose(*heads, atol=0.01)


def test_language_modeling_scores_are_the_references(learnt):
    run = learnt("language_modeling")
    text = (run.parent / "test.txt").read_text()
    ids = [*SentencePiece(run / "model/tokenizer.model", keeps_spacing=True).encode([text])[0], EOS]
    contexts = [ids[start : start + 30] for start in range(0, len(ids), 30)]
    nats = -sum(uncached(run, [], part[:-1])[range(len(part)), part].sum().item() for part in contexts)
    scores = scores_of(run)
    assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-4)
    assert scores["perplexity"] == pytest.approx(math.exp(nats / len(ids)), rel=1e-4)


def test_greedy_generation_is_the_references_and_ends_with_its_document(learnt):
    run = learnt("language_modeling")
    tokenizer = SentencePiece(run / "model/tokenizer.model", keeps_spacing=True)
    prompts = ["the", "today a big dog has", "the dog sees the cat\n"]
    escaped = "".join(prompt.replace("\n", "\\n") + "\n" for prompt in [*prompts, ""])
    for most in (2, 50):
        lines = manyheads("generate", run, "--precision=fp32", "--beam=1", f"--max-tokens={most}", stdin=escaped).out
        *found, blank = lines.splitlines()
        for prompt, line in zip(tokenizer.encode(prompts), found, strict=True):
            ids = list(prompt)
            while len(ids) < len(prompt) + most and (best := int(uncached(run, [], ids)[-1].argmax())) != EOS:
                ids.append(best)
            assert line == tokenizer.decode(ids[len(prompt) :]).replace("\n", "\\n")
        assert (blank, found[1].endswith("\\n")) == ("", most == 50)
    printed = manyheads("generate", run, "--prompt", prompts[1], "--precision=fp32", "--beam=1", "--max-tokens=20").out
    assert printed == prompts[1] + found[1].replace("\\n", "\n") + "\n"


def test_samples_run_past_the_context_and_do_not_depend_on_batches_or_ranks():
    config = write_task(".", "language_modeling")
    manyheads(
        "train",
        config,
        "data.train.0.documents=files",
        "data.max_length=16",
        "model.max_positions=16",
        "model.window=4",
    )
    flags = ("--precision=fp32", "--top-k=5", "--max-tokens=40")
    prompts = f"the dog\\n\n{'a cat ' * 30}\nthe dog\\n\n"
    lines = manyheads("generate", "runs/small", *flags, stdin=prompts).out.splitlines()
    assert len(set(lines)) == 3 and min(map(len, lines)) >= 40
    split = manyheads("generate", "runs/small", *flags, "--batch-size=1", "--pipeline=2", "--data=2", stdin=prompts)
    assert split.out.splitlines() == lines


def test_parsing(learnt):
    run = learnt("parsing")
    assert scores_of(run)["f1"] > 70
    predicted = manyheads("predict", run, "--input", run.parent / "test.mrg", "--tensor=2", "--precision=fp32").out
    assert predicted == (run / "predictions/held-out.txt").read_text()


def test_word_positions_count_words_on_both_sides_and_decoding_counts_as_training_does(learnt):
    loaded = load_trained([ModelFolder.find(learnt("parsing"))], Grid(), "fp32")
    (inference,) = loaded.ensemble.models
    row = ("the xyz sees", "(S (NP DT NN ) X )")
    examples = loaded.task.encode([row, row])
    batch = Batch.of(MicroBatch(examples), inference.attention)
    sizes = [len(ids) for ids in loaded.task.by_word([row[0].split()])[0]]
    words = {"source": [*np.repeat([0, 1, 2], sizes), 3], "target": [0, 0, 0, 1, 2, 2, 3, 3]}
    for side, expected in words.items():
        encoding = inference.model.positions[f"{side}_words"]
        assert torch.equal(encoding(getattr(batch, side), None), encoding.sinusoids.table[2 * expected])
    decoding = Decoding(inference, examples.source.between(0, 1))
    stepwise = torch.cat([decoding.step(token[None], torch.tensor([0])) for token in batch.target.ids[:8]])
    torch.testing.assert_close(stepwise, inference.log_probabilities(batch)[:8], atol=1e-4, rtol=0)


def test_a_teacher_counts_words_as_its_student_does(learnt):
    """The student starts as its teacher, so they can differ only if one of them is not told where the words are."""
    run = learnt("parsing")
    loss = f"train.loss={{name: distillation, teacher: {run}}}"
    start = (f"train.init_from={run}", "run_dir=student", "data.dir=data", "model.dropout=0")
    manyheads("train", run.parent / "small.yaml", loss, *start, "train.steps=1", "train.validate_every=0")
    assert metric(Path("student"), "train/divergence")[1] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("settings", [{"beam": 1}, {"beam": 5}, {"temperature": 9}, {"max_extra_tokens": 0}], ids=str)
def test_even_an_untrained_parser_writes_trees_over_the_inputs_words(untrained_parser, settings):
    lines = ["a", "the ( dog ) :-) sees", *sentences("test")[:9], "the dog " * 60, "x" * 200, "\u200b"]
    *trees, blank = Predictor(untrained_parser).predict([*lines, " "], **settings)
    assert blank.text == ""
    for line, (text, _) in zip(lines, trees, strict=True):
        tree = Tree.fromstring(text)
        assert tree.leaves() == line.replace("(", "-LRB-").replace(")", "-RRB-").split()
        assert all(len(node) and (len(node) == 1 or node.height() > 2) for node in tree.subtrees())
        assert ("(XX " in text) == (len(line) > 100)


@pytest.fixture(scope="module")
def untrained_parser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untrained")
    manyheads(
        "train", write_task(folder, "parsing"), f"run_dir={folder}/run", "train.steps=1", "train.validate_every=0"
    )
    return folder / "run"


@pytest.mark.parametrize("task", ["language_modeling", "classification", "parsing"])
def test_a_task_can_be_planned_and_rehearsed_before_it_has_data(task):
    settings = ("big", f"task={task}", "model.window=64", "model.global_tokens=2")
    assert json.loads(manyheads("plan", *settings, "--gpus=8", "--gpu=h100", "--json").out)["layouts"]
    assert manyheads("rehearse", *settings, "parallel.tensor=2", "parallel.pipeline=2").out.count("passed") == 2
