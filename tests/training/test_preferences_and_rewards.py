"""DPO, CPO and GRPO: against plain references on transformers' models, and on split layouts."""

import json
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.harness import Command, assert_follows, at_step, layout, manyheads, metric, refused, saved_steps, term_at
from support.language_models import EN_DE, load_theirs, tuning, write_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.loading import load_config
from manyheads.data.corpora.corpus import Corpus
from manyheads.data.corpora.synthetic import synthetic_corpus
from manyheads.data.manifest import Manifest
from manyheads.interop.weights import hf_order

RUN = Path("run")
PLAIN = ("optimizer.schedule=constant", "optimizer.weight_decay=0", "data.chat=false", "data.prompt={source}\n")


def preferences(count):
    pairs = synthetic_corpus()["train"]
    return [{"en": en, "chosen": de, "rejected": pairs[-n - 1][1]} for n, (en, de) in enumerate(pairs[:count])]


def log_probabilities(model, prompt, answer, temperature=1.0):
    if model.config.is_encoder_decoder:
        shifted = torch.tensor([[model.config.bos_token_id, *answer[:-1]]])
        logits = model(torch.tensor([prompt]), decoder_input_ids=shifted).logits[0]
    else:
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(answer)), answer]


def assert_step_is(step, model, optimizer, loss, value):
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    assert metric(RUN, "train/loss")[step] == pytest.approx(value, 1e-4)
    assert metric(RUN, "train/grad_norm")[step] == pytest.approx(norm.item(), 1e-3)


@pytest.mark.parametrize(("loss", "family"), [("dpo", "llama"), ("dpo", "t5gemma"), ("cpo", "gemma2")])
def test_the_loss_of_preferences_follows_its_formula(language_model, tmp_path, loss, family):
    theirs, ours = language_model(family)
    rows = preferences(4)
    model, tokenizer = load_theirs(theirs)
    pairs = []
    for row in rows:
        answers = [
            tokenizer(f"{row[side]}<eos>", add_special_tokens=False).input_ids for side in ("chosen", "rejected")
        ]
        pairs.append((tokenizer(f"{row['en']}\n").input_ids, answers))
    tokens = max(sum(2 * len(prompt) for prompt, _ in pairs), sum(len(a) for _, answers in pairs for a in answers))
    settings = [
        f"train.loss={loss}",
        f"train.batch_tokens={tokens}",
        "train.micro_batch_tokens=100",
        "optimizer.lr=1e-4",
    ]
    manyheads("train", *tuning(ours, write_rows(tmp_path / "rows.jsonl", rows), *EN_DE, *PLAIN, *settings))

    def sums():
        return torch.stack([log_probabilities(model, prompt, a).sum() for prompt, answers in pairs for a in answers])

    reference = sums().detach() if loss == "dpo" else 0
    lengths = torch.tensor([len(chosen) for _, (chosen, _) in pairs])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0)
    for step in range(1, 5):
        chosen, rejected = (sums() - reference).view(-1, 2).T
        expected = (-F.logsigmoid(0.1 * (chosen - rejected)) - (chosen / lengths if loss == "cpo" else 0)).mean()
        assert_step_is(step, model, optimizer, expected, expected.item())
        assert metric(RUN, "train/chosen_reward")[step] == pytest.approx(0.1 * chosen.mean().item(), 1e-3, 1e-4)


def keeping_samples(trainer, step):
    with Path("samples").open("ab") as file:
        for batch in step.batches:
            pickle.dump((step.number, batch.examples), file)


def kept_samples(number, order):
    """Each of the step's samples as its prompt, its answer, its count of chosen tokens and its reward."""
    with Path("samples").open("rb") as file:
        while file.peek(1):
            step, examples = pickle.load(file)
            for one in (examples.between(n, n + 1) for n in range(len(examples)) if step == number):
                sides = (order[side.tokens].tolist() for side in (one.source, one.target))
                yield *sides, int(one.label_totals[0]), float(one.further["reward"].tokens[0])


@pytest.mark.parametrize("family", ["gemma2", "t5gemma"])
def test_grpo_has_the_gradient_of_a_plain_reference_on_the_same_samples(language_model, tmp_path, family):
    from sacrebleu import sentence_chrf

    theirs, ours = language_model(family)
    Path("my_rewards.py").write_text("def length(sources, outputs, references):\n    return list(map(len, outputs))\n")
    rewards = "[chrf, {name: 'my_rewards:length', weight: -0.1}]"
    settings = [f"train.loss={{name: grpo, samples: 3, beta: 0.5, temperature: 0.8, rewards: {rewards}}}"]
    settings += ["train.batch_tokens=64", "train.micro_batch_tokens=80", "train.steps=3"]
    rows = {row["en"]: row["chosen"] for row in preferences(20)}
    corpus = write_rows(tmp_path / "rows.jsonl", [{"en": en, "de": de} for en, de in rows.items()])
    manyheads("train", *tuning(ours, corpus, *EN_DE, *PLAIN, *settings), before=at_step(keeping_samples))

    model, tokenizer = load_theirs(theirs)
    start, _ = load_theirs(theirs)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    for step in range(1, 4):
        samples = list(kept_samples(step, np.array(hf_order(ModelFolder(ours).tokenizer()))))
        for prompt, answer, chosen, reward in samples:
            text = " ".join(tokenizer.decode([id_ for id_ in answer if id_ not in (1, 3, 4)]).split())
            reference = rows[tokenizer.decode(prompt[1:]).strip()]
            assert reward == pytest.approx(sentence_chrf(text, [reference]).score - 0.1 * len(text), abs=1e-4)
            assert chosen in (len(answer), len(answer) - 1)
        rewards = torch.tensor([sample[3] for sample in samples]).view(-1, 3)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        tokens = sum(sample[2] for sample in samples)
        policy = 0
        divergence = 0
        for (prompt, answer, chosen, _), advantage in zip(samples, advantages.flatten(), strict=True):
            own, first = (log_probabilities(each, prompt, answer, 0.8)[:chosen] for each in (model, start))
            policy -= advantage * own.sum() / tokens
            divergence += ((first.detach() - own).exp() - (first.detach() - own) - 1).sum() / tokens
        assert_step_is(
            step, model, optimizer, policy + 0.5 * divergence, 0.5 * divergence.item() - rewards.mean().item()
        )
        assert metric(RUN, "train/divergence")[step] == pytest.approx(divergence.item(), 1e-2, 1e-6)
        assert metric(RUN, "train/reward")[step] == pytest.approx(rewards.mean().item(), 1e-4)
        assert metric(RUN, "train/length")[step] == pytest.approx(tokens / len(samples))
    assert metric(RUN, "train/divergence")[3] > 1e-4 and metric(RUN, "train/reward/length")
    (events,) = RUN.rglob("events.out.*")
    board = EventAccumulator(str(events)).Reload()
    assert b"reference:" in board.Tensors("train/samples/text_summary")[0].tensor_proto.string_val[0]


@pytest.mark.parametrize("family", ["gemma3_text", "t5gemma"])
@pytest.mark.parametrize("loss", ["cross_entropy", "dpo", "grpo"])
def test_a_run_is_the_same_on_a_split_model_and_goes_on_under_zero_3(language_model, tmp_path, loss, family):
    rows = [{"prompt": row.pop("en"), **row} for row in preferences(30)]
    choice = "{name: grpo, samples: 2, beta: 0.1}" if loss == "grpo" else loss
    settings = [
        "task=instruction",
        f"train.loss={choice}",
        "model.dropout=0.1",
        "data.valid=3",
        "train.validate_every=2",
    ]
    arguments = tuning(language_model(family)[1], write_rows(tmp_path / "rows.jsonl", rows), *settings, "data.dir=data")
    manyheads("train", *arguments, "run_dir=alone")
    Command("train", *arguments, *layout("tensor=2 pipeline=2"), before=term_at(2)).finish()
    assert saved_steps(RUN) == [2]
    manyheads("train", *arguments, *layout("data=2 zero=3 train.micro_batch_tokens=100"))
    assert_follows(RUN, Path("alone"))


@pytest.mark.parametrize(("loss", "text"), [("dpo", "data=2 zero=3"), ("grpo", "tensor=2 pipeline=2")])
def test_verify_takes_them_with_adapters(language_model, tmp_path, loss, text):
    corpus = write_rows(tmp_path / "rows.jsonl", preferences(30))
    settings = [*EN_DE, f"train.loss={loss}", "train.lora.rank=2", *layout(text)]
    assert (
        "matches one" in manyheads("verify", *tuning(language_model("llama")[1], corpus, *settings), "--steps", 2).out
    )


def drafts(path, count):
    rows = ["\t".join(["en", "draft", "final"])]
    rows += ["\t".join([row["en"], row["rejected"], row["chosen"]]) for row in preferences(count)]
    path.write_text("\n".join(rows) + "\n")
    return {"path": str(path), "columns": ["en", "final"], "rejected": "draft"}


def test_the_reference_is_computed_once_and_again_for_another_start(trained, tmp_path):
    table = drafts(tmp_path / "edits.tsv", 40)
    with Path(table["path"]).open("a") as file:
        file.write("Same.\tGleich.\tGleich.\nNo draft.\t\tKeiner.\nA dog.\tEin.\tEin Hund.\nA dog.\tHund.\tEin Hund.\n")
    shutil.copytree(trained / "model", "start")
    corpora = [
        f"data.train=[{json.dumps(table | {'rows': [11, 44]})}]",
        f"data.valid={json.dumps(table | {'rows': [1, 10]})}",
    ]
    arguments = tuning(
        "start", "", *EN_DE, *corpora, "train.loss=dpo", "train.validate_every=2", "train.best_by=preferred"
    )
    assert "Computing the log-probabilities" in manyheads("train", *arguments).err
    dropped = Manifest.of(RUN / "data").dropped
    assert (dropped["no_preference"], dropped["duplicate"]) == (2, 0)
    assert metric(RUN, "train/loss")[1] == pytest.approx(math.log(2), 1e-4)
    assert metric(RUN, "valid/preferred")[0] > 50
    assert "preferred" in manyheads("evaluate", RUN).out

    shutil.rmtree("start")
    assert "Computing" not in manyheads("train", *arguments, "train.steps=5").err
    shutil.copytree(sorted(trained.glob("checkpoints/step-*"))[0], "start")
    assert "prepared with another model" in refused("train", *arguments, "run_dir=other", "data.dir=run/data")


def test_preferences_are_made_of_a_model_s_best_and_worst_samples(trained, tmp_path):
    from sacrebleu import sentence_chrf

    pairs = dict(synthetic_corpus()["train"][:30])
    corpus = write_rows(tmp_path / "rows.jsonl", [{"en": en, "de": de} for en, de in pairs.items()])
    entry = {"path": str(corpus), "sampled_by": str(trained), "samples": 4}
    arguments = tuning(trained, "", *EN_DE, f"data.train=[{json.dumps(entry)}]", "train.loss=dpo")
    manyheads("train", *arguments)
    (made,) = Path("run/data-from-models").glob("*.pairs")
    options = ["--temperature", 1, "--n-best", 4]
    listed = manyheads("translate", trained, *options, stdin="".join(f"{en}\n" for en in pairs)).out.splitlines()
    for number, (source, chosen, rejected) in enumerate(map(json.loads, made.read_text().splitlines())):
        samples = [line.split("\t")[2] for line in listed[4 * number : 4 * number + 4]]
        scores = {text: sentence_chrf(text, [pairs[source]]).score for text in samples}
        assert (scores[chosen], scores[rejected]) == (max(scores.values()), min(scores.values()))
    assert metric(RUN, "train/loss")[1] == pytest.approx(math.log(2), 1e-4)
    assert "Sampling" not in manyheads("train", *arguments).err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.loss=dpo train.init_from=null", "needs train.init_from"),
        ("train.loss=dpo data.augment.case=0.1", "compares texts as they are"),
        ("train.loss=cpo data.train.0.columns=[1,2,3]", "`rejected` apart"),
        ("train.loss=cpo", "cannot find"),
        ("train.loss=grpo train.loss.rewards=chrff", "must be one of bleu"),
        ("train.loss=grpo train.loss.rewards=my_rewards:nothing", "must return a finite number for each"),
    ],
)
def test_mistakes_are_named(trained, tmp_path, settings, message):
    Path("my_rewards.py").write_text("def nothing(sources, outputs, references):\n    return [None] * len(outputs)\n")
    corpus = write_rows(tmp_path / "rows.jsonl", [{"en": en, "de": de} for en, de in synthetic_corpus()["train"][:30]])
    assert message in refused("train", *tuning(trained, corpus, *EN_DE, *settings.split(" ")))


@pytest.mark.parametrize(
    ("headings", "loss", "trained_on", "held_out"),
    [
        ("en de chosen rejected", "cpo", "en chosen rejected", "en chosen rejected"),
        ("en de chosen rejected", "cross_entropy", "en de", "en de rejected"),
        ("Prompt Rejected Chosen", "cross_entropy", "prompt chosen rejected", "prompt chosen rejected"),
        ("en de rejected", "cpo", "en de rejected", "en de rejected"),
    ],
)
def test_the_columns_of_preferences_are_found_by_their_headings(headings, loss, trained_on, held_out):
    Path("rows.csv").write_text(
        f"{headings.replace(' ', ',')}\n" + ",".join(f"The {word}." for word in headings.lower().split())
    )
    data = load_config("tiny", [*EN_DE, f"train.loss={loss}", "data.train.0.path=rows.csv"]).resolved_data
    for is_for_training, expected in {True: trained_on, False: held_out}.items():
        (row,) = Corpus("rows", data.train[0], data, is_for_training).rows()
        assert list(row) == [f"The {word}." for word in expected.split()]


@pytest.mark.parametrize(
    ("given", "rate"),
    [({}, 1e-5), ({"extends": "lora"}, 1e-4), ({"extends": "fine-tune"}, 1e-5), ({"optimizer": {"lr": 0.002}}, 0.002)],
)
def test_the_default_rate_is_a_tenth_of_fine_tuning_s(given, rate):
    assert load_config(given, ["train.init_from=model", "train.loss=dpo"]).optimizer.lr == pytest.approx(rate)
