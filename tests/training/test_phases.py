"""Changes in the course of a run: planned as phases, made by hand, and on a branch."""

import signal
from pathlib import Path

import pytest
from support.harness import (
    Command,
    assert_follows,
    assert_same_state,
    assert_weights_are_close,
    at_step,
    layout,
    manyheads,
    metric,
    pairs_in,
    refused,
    saved_steps,
    wait_until,
    write_pairs,
)
from support.toy import as_pairs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from manyheads.config.loading import load_config
from manyheads.config.phases import Phase

SHORT = layout("train.steps=9 train.checkpoint_every=4 train.valid_beam=0")
CLEAN = "[{source: clean.en, target: clean.de}]"
BY_HAND = ("optimizer.lr=0.02", "optimizer.schedule=linear", "train.batch_tokens=300", "model.dropout=0.3")
BY_HAND += ("train.label_smoothing=0", f"data.train={CLEAN}")
PLANNED = (
    "phases=[{after: 4, optimizer: {lr: 0.02, schedule: linear}, train: {batch_tokens: 300, label_smoothing: 0}, "
    f"model: {{dropout: 0.3}}, data: {{train: {CLEAN}}}}}]"
)


def kill_at(number):
    def action(trainer, step):
        if step.number == number:
            wait_until(Path(trainer.config.run_dir, "checkpoints/step-00000004").exists)
            signal.raise_signal(signal.SIGKILL)

    return at_step(action)


def test_a_planned_change_is_the_same_change_by_hand_after_a_kill_on_another_layout(project):
    write_pairs(Path("clean"), pairs_in("train")[:40])
    planned = Path("planned")
    hand = Path("hand")
    assert "From step 5: data.train=" in manyheads("train", project, *SHORT, PLANNED, "run_dir=planned").err
    command = ("train", project, *SHORT, "run_dir=hand")
    assert Command(*command, before=kill_at(6)).finish().code
    unchanged = metric(hand, "train/loss")[5]
    assert "add --change" in refused(*command, *BY_HAND[:4])
    assert "seed was 1" in refused(*command, *BY_HAND, "seed=2", "--change")
    manyheads(*command, *BY_HAND, "--change", *layout("tensor=2 data=2 zero=3"))
    assert_follows(hand, planned)
    assert_weights_are_close(hand, planned)
    assert metric(hand, "train/lr") == metric(planned, "train/lr")
    assert metric(hand, "train/loss")[5] != pytest.approx(unchanged, rel=1e-3)
    assert max(metric(hand, "train/tokens").values()) > 250

    # It is recorded as the very phase, and needs the flag only once.
    assert load_config(hand / "config.yaml").phases == load_config(planned / "config.yaml").phases
    (event,) = EventAccumulator("hand/tensorboard").Reload().Tensors("changes/text_summary")
    assert event.step == 5 and b"optimizer.lr=0.02" in event.tensor_proto.string_val[0]
    assert "optimizer.lr was 0.02 and is now 0.005" in refused(*command, *BY_HAND[1:])
    for name in ("train.en", "train.de"):  # the first corpus is no longer needed
        Path(name).write_text("Gone.\n")
    manyheads(*command, *BY_HAND, "train.steps=10")
    write_pairs(Path("other"), pairs_in("clean")[:30])
    assert "other prepared data" in refused(*command, *BY_HAND, f"data.train={CLEAN.replace('clean', 'other')}")


def test_the_rate_the_dropout_and_the_smoothing_of_a_phase_are_those_of_a_plain_config(small):
    """With a first step that changes no weight, the second is that of a run which had them all along."""
    start = ("train.steps=2", "train.validate_every=0", "optimizer.warmup_steps=0", "optimizer.lr=1e-30")
    phase = "phases={after: 1, model: {dropout: 0.4}, train: {label_smoothing: 0.3}, data: {subword_dropout: 0}}"
    manyheads("train", small, *start, phase, "run_dir=phased")
    manyheads("train", small, *start, "model.dropout=0.4", "train.label_smoothing=0.3", "run_dir=plain")
    phased, plain = (metric(Path(run), "train/loss") for run in ("phased", "plain"))
    assert phased[2] == plain[2] and phased[1] != plain[1]


def test_new_weights_need_no_new_data_and_change_the_mix(project):
    def note(trainer, step):
        tag = trainer.task.tokenizer.encode(["<a>"])[0][0]
        firsts = [source[0] == tag for batch in step.batches for source, _ in as_pairs(batch.examples)]
        with Path("shares").open("a") as file:
            print(sum(firsts) / len(firsts), file=file)

    corpora = "[{source: train.en, target: train.de, tag: <a>, weight: %s}, {source: train.en, target: train.de}]"
    phase = f"phases={{after: 4, data: {{train: {corpora % 0.02}}}}}"
    manyheads("train", project, *SHORT, f"data.train={corpora % 30}", phase, before=at_step(note))
    shares = list(map(float, Path("shares").read_text().split()))
    assert min(shares[:4]) > 0.8 and max(shares[4:]) < 0.2
    assert not list(Path().glob("data-*"))


def test_a_branch_goes_on_as_its_parent_did_unless_it_is_changed(project):
    settings = layout(
        "train.steps=9 train.checkpoint_every=2 train.keep_optimizer_every=4 train.valid_beam=0 data.dir=null"
    )
    manyheads("train", project, *settings, "run_dir=parent")
    assert "step-00000004, step-00000008" in refused("branch", "parent/checkpoints/step-00000002", "--output=no")
    for name in ("same", "lower"):
        manyheads("branch", "parent/checkpoints/step-00000004", f"--output={name}")
    assert "Learning" not in manyheads("train", project, *settings, "run_dir=same").err
    assert_same_state(Path("same"), Path("parent"))
    manyheads("train", "lower/config.yaml", "optimizer.lr=0.0001", "--change")
    parent, lower = (metric(Path(run), "train/loss") for run in ("parent", "lower"))
    assert [step for step in parent if parent[step] != lower[step]] == [6, 7, 8, 9]
    assert saved_steps(Path("lower"))[0] == 4


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ("[{after: 5}, {after: 2}]", "a later step"),
        ("{after: 2, model: {d_model: 8}}", "unknown key phases.0.model.d_model"),
        ("{after: 2, train: {batch_tokens: 3}}", "cannot hold the longest"),
        ("{after: 2, data: {train: [{source: no.en, target: no.de}]}}", "there is no file"),
    ],
)
def test_a_bad_phase_is_refused_before_training(small, phases, message):
    assert message in refused("train", small, f"phases={phases}")
    assert not Path("runs/small/metrics.jsonl").exists()


def test_the_work_on_phases_grows_with_their_count_and_no_faster(small, monkeypatch):
    calls = []
    changes = Phase.changes
    monkeypatch.setattr(Phase, "changes", lambda *arguments: calls.append(1) or changes(*arguments))
    phases = [{"after": n, "optimizer": {"lr": n / 1000}} for n in range(1, 301)]
    settings = load_config({"extends": small, "phases": phases}).after(0)
    assert [each.optimizer.lr for each in settings[1:]] == [n / 1000 for n in range(1, 301)]
    assert len(calls) < 20 * len(phases)
