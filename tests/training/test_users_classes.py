"""Users' classes on real ranks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.harness import (
    ROOT,
    Command,
    assert_follows,
    assert_same_state,
    at_step,
    checkpoints,
    layout,
    manyheads,
    metric,
    refused,
    tensors,
    term_at,
)
from support.layouts import FEW_TOKENS, assert_copies_are_identical, note_fragments

from manyheads.workflow.verify import TOLERANCES

RUN = Path("runs/small")
SHORT = ("train.steps=3",)
PLAIN = ("model.attention=support.plugins:PlainAttention", "model.feed_forward=support.plugins:PlainFeedForward")
EXAMPLES = {
    "attention": ["model.attention=examples.gated_attention:GatedAttention"],
    "loss": ["train.loss=examples.confidence_penalty:ConfidencePenalty"],
    "optimizer": ["optimizer.name=examples.adamax:AdaMax"],
    "task": [
        "task=examples.restoration:Restoration",
        *("data.train=[{path: train.de}]", "data.valid={path: valid.de}", "data.test={}", "data.vocab_size=400"),
    ],
    "callback": ["train.callbacks=examples.activation_monitor:ActivationMonitor"],
}
LOGGED = {
    "attention": "gate/encoder.00",
    "loss": "train/entropy",
    "optimizer": "train/loss",
    "task": "valid/chrf",
    "callback": "train/largest_activation",
}


@pytest.mark.parametrize("kind", EXAMPLES)
def test_an_example_passes_verify_on_a_split_model_and_resumes_on_another_layout(project, kind):
    settings = (project, *SHORT, *EXAMPLES[kind])
    split = layout("tensor=2 pipeline=2")
    assert "matches one process" in manyheads("verify", *settings, *split, "--steps", 2).out
    manyheads("train", *settings, "run_dir=unbroken")
    assert Command("train", *settings, *split, "train.validate_every=0", before=term_at(2)).finish().code == 143
    assert "Resuming from step 2" in manyheads("train", *settings).err
    assert_follows(RUN, Path("unbroken"))
    assert metric(RUN, LOGGED[kind]) == pytest.approx(metric(Path("unbroken"), LOGGED[kind]), rel=1e-4) != {}
    if kind == "callback":
        assert (RUN / "saved.txt").read_text().split() == ["step-00000002", "step-00000003"]
    if kind == "task":
        assert "exact match" in manyheads("evaluate", RUN).out
        assert manyheads("predict", RUN, "--import=examples.restoration", stdin="der hund\n\n").out.count("\n") == 2


@pytest.mark.parametrize(
    ("precision", "text"),
    [
        ("fp32", "tensor=2 pipeline=2 cuts=[1] activation_checkpointing=true train.micro_batch_tokens=40"),
        ("fp32", "data=2 zero=3 activation_checkpointing=true train.micro_batch_tokens=60"),
        ("bf16", "data=2 zero=2 offload=true"),
        ("fp16", "pipeline=2 data=2"),
    ],
)
def test_ordinary_modules_with_a_loss_term_in_every_layer_follow_one_process(small, unbroken, precision, text):
    same = (*SHORT, FEW_TOKENS, *PLAIN, EXAMPLES["loss"][0], "train.checkpoint_every=1")
    expected = unbroken(*same)
    manyheads("train", small, *same, f"train.precision={precision}", *layout(text), before=at_step(note_fragments))
    assert_follows(RUN, expected, *TOLERANCES[precision])
    assert_copies_are_identical(layout(text))
    for tag in ("energy/encoder.00", "energy/decoder.01", "train/entropy"):
        assert metric(RUN, tag) == pytest.approx(metric(expected, tag), rel=TOLERANCES[precision][1])
    first, last = (tensors(checkpoints(RUN)[place]) for place in (0, -1))
    assert {name for name in last if (first[name] == last[name]).all()} == {name for name in last if ".fixed." in name}


def test_the_engine_gives_a_term_its_weight(small):
    """Plain SGD lowers the loss by the rate times the squared gradient norm, only if that is this loss's gradient."""
    settings = layout(
        "optimizer.name=support.plugins:Sgd optimizer.lr=2e-4 optimizer.warmup_steps=1 optimizer.clip_norm=null "
        "model.dropout=0 model.feed_forward.dropout=0 model.feed_forward.weight=3 train.steps=2 train.validate_every=0"
    )

    def the_same_batch_twice():
        from manyheads.training.trainer import Trainer

        steps = Trainer.steps
        Trainer.steps = lambda trainer, *_: (next(steps(trainer, done, 0)) for done in range(2))

    manyheads("train", small, PLAIN[1], *settings, before=the_same_batch_twice)
    loss = metric(RUN, "train/loss")
    norm = metric(RUN, "train/grad_norm")
    assert loss[1] - loss[2] == pytest.approx(2e-4 * norm[1] ** 2, rel=0.02)
    assert tensors(checkpoints(RUN)[-1], "optimizer") == {}


def test_other_random_numbers_agree_between_tensor_ranks_and_after_a_resume(small, unbroken):
    settings = (*SHORT, FEW_TOKENS, "model.feed_forward=support.plugins:Noisy", PLAIN[0], "parallel.tensor=2")
    assert Command("train", small, *settings, before=term_at(2)).finish().code == 143
    manyheads("train", small, *settings, "parallel.activation_checkpointing=true", before=at_step(note_fragments))
    assert_same_state(RUN, unbroken(*settings))
    assert_copies_are_identical(["tensor"])


def test_a_users_layer_goes_into_a_trained_model_and_its_copies_stay_identical(small, unbroken, monkeypatch):
    settings = (f"train.init_from={unbroken()}", "model.feed_forward=support.plugins:Adapted", "train.steps=3")
    log = manyheads("train", small, *settings, "parallel.tensor=2", before=at_step(note_fragments)).err
    assert "newly initialised: 8 tensors, such as decoder.0.feed_forward.adapter" in log
    assert_copies_are_identical(["tensor"])
    before, after = (tensors(checkpoints(run)[-1]) for run in (unbroken(), RUN))
    assert {name for name in before if (before[name] == after[name]).all()} == {
        name for name in before if ".up." in name
    }
    monkeypatch.setenv("WORLD_SIZE", "2")  # as some clusters set it for every job
    assert "scores.json only" not in manyheads("evaluate", RUN).err


def test_a_run_goes_on_without_a_callback_whose_module_is_gone(small):
    Path("mine.py").write_text("import manyheads\nclass A(manyheads.Callback):\n  def close(self): import helper")
    Path("helper.py").write_text("print('imported late')")
    assert "imported late" in manyheads("train", small, "train.steps=1", "train.callbacks=mine:A").out
    Path("mine.py").unlink()
    manyheads("status", RUN)
    assert "Resuming from step 1" in manyheads("train", small, "train.steps=2").err


def test_a_buffer_that_changes_is_refused_before_step_1(small):
    assert "changes in training" in refused("train", small, "model.feed_forward=support.plugins:WithBatchNorm")


def test_a_users_model_is_planned_and_rehearsed():
    settings = ("base", *PLAIN, EXAMPLES["loss"][0], "optimizer.name=support.plugins:Sgd")
    found = json.loads(manyheads("plan", *settings, "--gpus=1", "--gpu=h100", "--json").out)
    learning = found["parameters"] - 12 * 512 * 512  # each layer has a frozen matrix
    assert found["layouts"][0]["memory_gib"]["optimizer"] * 2**30 == pytest.approx(4 * learning)
    assert manyheads("rehearse", *settings, *layout("tensor=2 pipeline=2")).out.count("passed") == 2


def test_a_model_folder_never_imports_code_but_a_flag_or_a_config_does(small):
    Path("mine.py").write_text(f"open('imported', 'w').close()\n{(ROOT / 'examples/gated_attention.py').read_text()}")
    manyheads("run", small, "train.steps=1", "model.attention=mine:GatedAttention")
    shutil.copy("mine.py", RUN / "model")
    Path("imported").unlink()
    fine_tuning = ("train", small, f"train.init_from={RUN}", "run_dir=new", "train.steps=1")
    for command in (("translate", RUN), ("export", RUN, "--format=ctranslate2", "--output=out"), fine_tuning):
        assert "add --import mine" in refused(*command)
    assert not Path("imported").exists()
    assert manyheads("translate", RUN, "--import=mine", "--tensor=2", stdin="A dog.\n").out.count("\n") == 1
    assert "model.attention=mine:Gated" in refused(
        "export", RUN, "--import=mine", "--format=ctranslate2", "--output=out"
    )
    manyheads(*fine_tuning, "imports=mine", "optimizer.lr=1e-9")
    name = "encoder.0.self_attention.gate.weight"
    np.testing.assert_allclose(tensors(checkpoints(Path("new"))[-1])[name], tensors(RUN / "model")[name], atol=1e-7)


def test_a_users_tokenizer_and_metric_serve_a_whole_run(project):
    settings = ["data.vocab_type=support.plugins:Words", "score.metrics=support.plugins:LengthGap"]
    settings += layout("train.best_by=length_gap average.best=1 train.validate_every=4 train.steps=16 train.samples=1")
    assert "length gap" in manyheads("run", project, *settings).out
    gaps = metric(RUN, "valid/length_gap")
    loss = metric(RUN, "valid/loss")
    assert len(set(gaps.values())) > 1
    assert json.loads((RUN / "model/model.json").read_text())["steps"] == [min(gaps, key=lambda s: (gaps[s], loss[s]))]
    written = manyheads("translate", RUN, "--import=support.plugins", "--input=test.en", "--as-is", "--output=out").out
    assert not written and set(Path("out").read_text().split()) <= set(
        json.loads((RUN / "model/tokenizer.model").read_text())
    )
    files = ("--hyp=translations.txt", "--ref=test.de", "--lang=de", "--json", "--metric=support.plugins:LengthGap")
    shutil.copy(RUN / "translations/held-out.txt", "translations.txt")
    scores = json.loads((RUN / "scores.json").read_text())["held-out"]
    assert json.loads(manyheads("score", *files).out)["length_gap"] == scores["length_gap"]
