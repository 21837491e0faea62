"""The training loop on one rank: its steps, resuming, stopping early and what it refuses."""

import json
import math
import os
import pty
import shutil
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from support import reference
from support.harness import (
    Command,
    assert_same_state,
    checkpoints,
    manyheads,
    metric,
    refused,
    saved_steps,
    tensors,
    term_at,
)
from support.toy import as_pairs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from manyheads.checkpoint.progress import Progress, Validation
from manyheads.config.loading import load_config
from manyheads.data.corpora.text import read_lines
from manyheads.data.loader.order import Order
from manyheads.data.loader.stream import training_steps
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.model.transformer import Transformer
from manyheads.parallel.parameters import initial_values
from manyheads.training.validation import Samples, Validator

RUN = Path("runs/small")


def test_the_engine_follows_a_plain_torch_loop_around_the_reference_model(small):
    overrides = ["model.dropout=0", "train.steps=4"]
    manyheads("train", small, *overrides)
    config = load_config(small, overrides)
    weights = {}
    for name, parameter in Transformer(config.resolved_model(), 607).named_parameters():
        shape = parameter.placement.shape
        values = initial_values(config.seed, name, parameter.placement, 0, math.prod(shape))
        weights[name] = torch.from_numpy(values).double().view(shape).requires_grad_()
    groups = [{"params": [values], "weight_decay": 0.1 * (values.dim() > 1)} for values in weights.values()]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-9)
    for number, step in enumerate(
        islice(training_steps(Order(config.data_dir, config.seed, config.resolved_data), 0, 200, 200, 0, 1), 4), 1
    ):
        pairs = as_pairs(step.micro_batches[0].examples)
        loss = reference.summed_loss(weights, config.resolved_model(), pairs, 0.1) / sum(
            len(target) + 1 for _, target in pairs
        )
        adam.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.9)
        for group in adam.param_groups:
            group["lr"] = 0.005 * number / 5
        adam.step()
        assert metric(RUN, "train/loss")[number] == pytest.approx(loss.item(), rel=1e-5)
        assert metric(RUN, "train/grad_norm")[number] == pytest.approx(norm.item(), rel=1e-4)
    assert metric(RUN, "train/grad_norm")[1] > 0.9, "clipping must take part"
    for name, values in tensors(checkpoints(RUN)[-1]).items():
        np.testing.assert_allclose(values, weights[name].detach(), atol=5e-5, err_msg=name)

    tokenizer = SentencePiece(config.data_dir / "tokenizer.model")
    pairs = list(
        zip(*(tokenizer.encode(list(read_lines(small.parent / f"valid.{lang}"))) for lang in ("en", "de")), strict=True)
    )
    loss = reference.summed_loss(weights, config.resolved_model(), pairs, 0).item() / sum(
        len(target) + 1 for _, target in pairs
    )
    assert metric(RUN, "valid/loss")[4] == pytest.approx(loss, rel=1e-5)
    assert metric(RUN, "valid/perplexity")[4] == pytest.approx(math.exp(loss), rel=1e-4)


@pytest.mark.parametrize("overrides", [(), ("parallel.data=2", "model.attention_dropout=0.1")], ids=str)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one_bit_for_bit(small, unbroken, overrides):
    for step in (7, 18):
        assert Command("train", small, *overrides, before=term_at(step)).finish().code == 143
        assert saved_steps(RUN)[-1] == step
    assert "Resuming from step 18" in manyheads("train", small, *overrides).err
    assert metric(RUN, "train/epoch")[7] < 1 < metric(RUN, "train/epoch")[18]
    assert_same_state(RUN, unbroken(*overrides))
    for tag in ("train/loss", "train/grad_norm", "train/lr", "valid/loss"):
        assert metric(RUN, tag) == metric(unbroken(*overrides), tag)
    manyheads("average", RUN)
    assert json.loads((RUN / "model/model.json").read_text())["steps"] == [5, 10, 15, 20]


def test_logs_hold_each_step_once_after_a_checkpoint_is_lost(small, unbroken):
    shutil.copytree(unbroken(), RUN)
    shutil.rmtree(checkpoints(RUN)[-1])
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "tra')
    outcome = manyheads("train", small, "train.steps=22")
    assert "step 22/22  loss" in outcome.err
    assert "\r" not in outcome.err
    assert "step 22/22  loss" in (RUN / "logs/train.log").read_text()
    events = EventAccumulator(str(RUN / "tensorboard")).Reload()
    for tag in ("train/loss", "train/grad_norm", "train/lr", "train/tokens", "speed/tokens_per_second"):
        assert [event.step for event in events.Scalars(tag)] == list(metric(RUN, tag)) == list(range(1, 23))
    for tag in ("train/loss", "valid/loss", "valid/perplexity", "valid/bleu"):
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(metric(RUN, tag))


def test_a_terminal_gets_a_progress_bar(small):
    screen, terminal = pty.openpty()

    def on_the_terminal():
        import termios

        termios.tcsetwinsize(terminal, (24, 120))
        os.dup2(terminal, sys.stderr.fileno())

    manyheads("train", small, "train.steps=3", before=on_the_terminal)
    shown = os.read(screen, 1 << 16).decode()
    assert "3/3 [" in shown
    assert "step 2/3" not in shown


def scripted_validation(losses):
    def before():
        Validator.validate = lambda _, step: (
            Validation(step=step, loss=losses[step - 1], scores={"bleu": 0}),
            Samples("", {}),
        )

    return before


def test_early_stopping_counts_across_a_resume_and_the_best_is_kept(small):
    settings = ["train.validate_every=1", "train.patience=5", "train.checkpoint_every=2", "train.keep_checkpoints=1"]
    settings += ["average.last=2"]
    script = scripted_validation([5, 4, 1, 2, 2, 3, 3, 3, 0, 0, 0, 0])
    manyheads("train", small, *settings, "train.steps=5", before=script)
    assert "Stopped early" in manyheads("train", small, *settings, "parallel.data=2", before=script).err
    assert saved_steps(RUN) == [3, 6, 8]
    assert [bool(list(path.glob("optimizer*"))) for path in checkpoints(RUN)] == [False, True, True]
    assert "Training is done, at step 8" in manyheads("train", small, *settings).err


def test_the_best_n_are_kept_and_averaged(small):
    settings = ["train.validate_every=1", "train.steps=8", "train.checkpoint_every=0", "average.best=3"]
    manyheads("run", small, *settings, before=scripted_validation([9, 1, 8, 3, 7, 2, 6, 5]))
    assert json.loads((RUN / "model/model.json").read_text())["steps"] == [2, 4, 6]


def test_checkpoints_by_the_clock(small):
    manyheads(
        "train", small, "train.steps=3", "train.checkpoint_every=0", "train.checkpoint_minutes=1e-6", "parallel.data=2"
    )
    assert saved_steps(RUN) == [1, 2, 3]
    assert all(Progress.of(path).scheduled for path in checkpoints(RUN))


def test_a_different_run_is_refused_by_name_and_can_start_from_these_weights(small, unbroken):
    shutil.copytree(unbroken(), RUN)
    before = {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()}
    message = refused("run", small, "optimizer.lr=0.001", "model.dropout=0.2", "train.steps=30")
    assert "model.dropout was 0.1 and is now 0.2, optimizer.lr was 0.005 and is now 0.001" in message
    assert {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()} == before

    (start,) = (word for word in message.split() if word.startswith("train.init_from="))
    new = ["run_dir=new", "data.dir=new/data", "data.vocab_size=300", "optimizer.lr=1e-9", "parallel.tensor=2", start]
    manyheads("train", small, *new, "train.steps=1")
    assert Path("new/data/tokenizer.model").read_bytes() == (small.parent / "data/tokenizer.model").read_bytes()
    for name, values in tensors(checkpoints(Path("new"))[-1]).items():
        np.testing.assert_allclose(values, tensors(checkpoints(RUN)[-1])[name], atol=1e-7)
    manyheads("prepare", small, start, "run_dir=on-the-same-data")
    assert "which has model.d_ff=64. Leave out d_ff" in refused("prepare", small, start, "run_dir=b", "model.d_ff=32")


@pytest.mark.parametrize("name", ["train.de", "valid.de"])
def test_data_prepared_again_from_other_text_is_not_taken_for_the_runs(project, unbroken, name):
    shutil.copytree(unbroken(), RUN)
    Path(name).write_text(Path(name).read_text().replace("e ", "en "))
    assert "other prepared data" in refused("train", project, "train.steps=30")
    assert "other prepared data" in refused("run", project)
    assert (RUN / "config.yaml").read_text() == (unbroken() / "config.yaml").read_text()


def test_a_missing_test_set_is_found_before_training_on_prepared_data(small):
    assert "there is no file" in refused("run", small, "data.test.held-out.source=absent")
    assert not RUN.exists()


def test_with_no_test_set_the_prepared_validation_set_is_scored(project, small):
    shutil.copytree(small.parent / "data", "data")
    Path("valid.en").unlink()
    assert "valid (7 sentences)" in manyheads("run", project, "data.test={}", "train.steps=1").out


def test_a_folder_with_other_files_is_not_overwritten(small):
    Path("config.yaml").write_text("mine: yes")
    assert "not from a manyheads run" in refused("train", small, "run_dir=.")
    assert Path("config.yaml").read_text() == "mine: yes"


def test_a_run_that_saved_nothing_can_be_started_again_with_other_settings(small, unbroken):
    shutil.copytree(unbroken(), RUN, ignore=shutil.ignore_patterns("checkpoints"))
    manyheads("train", small, "train.steps=2", "model.d_ff=16", "model.positions=learned")
    assert list(metric(RUN, "train/loss")) == [1, 2]
