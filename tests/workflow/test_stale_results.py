"""Whatever is derived is checked against what it was made from, and against its own checksum."""

import json
import shutil
from pathlib import Path

import pytest
from support.harness import (
    Command,
    at_step,
    checkpoints,
    flip_a_bit,
    layout,
    manyheads,
    metric,
    pairs_in,
    refused,
    scores_in,
    stored_pairs,
    tensors,
    write_pairs,
)
from support.toy import write_random_model

from manyheads import Translator
from manyheads.checkpoint.average import average
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.progress import Progress, Validation
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.inference.output import LineOutput

RUN = Path("runs/small")
SHORT = layout("train.steps=4 train.checkpoint_every=2 train.valid_beam=0 average.last=2 decode.beam=1")


def test_a_changed_byte_in_any_file_of_a_run_is_repaired_or_named_and_changes_no_result(project):
    def results():
        files = ("scores.json", "translations/held-out.txt", "model/weights.json", "model/tokenizer.model")
        ModelFolder(RUN / "model").weights.verify()
        return [(RUN / name).read_bytes() for name in files]

    summary = manyheads("run", project, *SHORT, "data.dir=null").out
    expected = results()
    whole = shutil.copytree(RUN, Path("whole"))
    names = sorted(path.relative_to(whole) for path in whole.rglob("*") if path.is_file())
    assert len(names) > 30
    for name in names:
        shutil.rmtree(RUN)
        shutil.copytree(whole, RUN)
        flip_a_bit(RUN / name)
        outcome = Command("run", RUN / "config.yaml").finish()
        if outcome.code:
            assert outcome.code == 2 and name.name in outcome.err, (name, outcome.err)
        else:
            assert (outcome.out, results()) == (summary, expected), name


def test_an_average_and_its_scores_follow_checkpoints_that_are_trained_again(small):
    manyheads("run", small, *SHORT, "average.last=1")
    shutil.rmtree(checkpoints(RUN)[-1])
    again = (small, *SHORT, "average.last=1", "optimizer.lr=0.05", "--change")
    manyheads("train", *again)
    assert ModelFolder.find(RUN).path == checkpoints(RUN)[-1]
    assert json.loads(manyheads("status", RUN, "--json").out)["state"] == "trained"
    assert "Scoring" in manyheads("run", *again).err
    assert all((values == tensors(checkpoints(RUN)[-1])[name]).all() for name, values in tensors(RUN / "model").items())


def test_the_best_are_averaged_again_when_another_score_ranks_them(trained):
    run = shutil.copytree(trained, RUN)
    newest = checkpoints(run)[-1]
    ranks = [Validation(step=200, loss=1, scores={"bleu": 1}), Validation(step=240, loss=2, scores={"bleu": 9})]
    Progress.of(newest).model_copy(update={"validations": ranks}).write(newest / "progress.json")
    for by, step in {"loss": 200, "bleu": 240}.items():
        assert average(RunFolder(run).read_config(["average.best=1", f"train.best_by={by}"])).card.steps == [step]


def test_an_edited_translation_is_made_again_and_kept(trained):
    shutil.copytree(trained, RUN)
    (RUN / "translations/held-out.txt").write_text("My own.\n")
    manyheads("run", RUN / "config.yaml")
    assert scores_in(RUN) == scores_in(trained)
    assert [path.read_text() for path in RUN.glob("translations/*.damaged")] == ["My own.\n"]


def test_another_models_work_is_done_again_if_the_model_or_the_file_has_changed(project, trained):
    def prepared():
        shutil.rmtree("data", ignore_errors=True)
        manyheads(*command)
        return sorted(stored_pairs())

    write_pairs(Path("mono"), pairs_in("train")[:20])
    shutil.copytree(trained / "model", "teacher")
    corpus = "data.train.1={source: mono.en, translated_by: teacher, tag: <t>, decode: {beam: 1, max_tokens: 9}}"
    command = ("prepare", project, corpus, "data.clean.max_ratio=null")
    first = prepared()
    (made,) = Path("data-from-models").glob("*.tsv")
    made.write_text("".join(made.read_text().splitlines(True)[:5]))
    assert prepared() == first

    shutil.rmtree("teacher")
    write_random_model(Path("teacher"), trained / "model/tokenizer.model")
    assert "prepared with another model" in refused(*command)
    second = prepared()
    assert second != first
    shutil.rmtree("teacher")
    assert prepared() == second


@pytest.mark.parametrize("changed", ["a.en", "b.de"])
def test_one_absent_file_leaves_the_others_checked(project, changed):
    write_pairs(Path("a"), pairs_in("train")[:120])
    write_pairs(Path("b"), pairs_in("train")[120:])
    command = ("prepare", project, "data.train=[{source: a.en, target: a.de}, {source: b.en, target: b.de}]")
    manyheads(*command)
    Path("b.en").unlink()
    manyheads(*command)
    flip_a_bit(Path(changed))
    assert "prepared with a different data.train." in refused(*command)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_partial_output_is_resumed_only_if_it_is_whole(is_damaged):
    made_from = {"input": "the same"}
    for items, line in enumerate(("one\n", "two\n"), 1):
        with pytest.raises(KeyboardInterrupt), LineOutput.to(Path("out"), made_from) as output:
            output.append(line, items)
            raise KeyboardInterrupt
    if is_damaged:
        flip_a_bit(Path(".out.partial"))
    with LineOutput.to(Path("out"), made_from) as output:
        assert output.so_far.items == (0 if is_damaged else 2)
    assert Path("out").read_text() == ("" if is_damaged else "one\ntwo\n")


def diverging_at(*steps, meanwhile=lambda: None):
    def refuse(trainer, step):
        trainer.outlier_limits = (0, 0) if step.number in steps else ()
        if step.number == steps[0]:
            meanwhile()

    return at_step(refuse)


def test_a_rollback_never_takes_another_model_than_the_run_began_with(small, trained):
    def replace_base():
        shutil.rmtree("base")
        shutil.copytree(checkpoints(trained)[0], "base")

    shutil.copytree(trained / "model", "base")
    settings = "train.checkpoint_every=1000 train.max_skipped_steps=2 train.rollbacks=1 train.valid_beam=0"
    command = ("train", small, "train.init_from=base", "train.lora.rank=2", *layout(settings))
    manyheads(*command, "train.steps=2")
    outcome = Command(*command, "run_dir=other", before=diverging_at(2, 3, meanwhile=replace_base)).finish()
    assert outcome.code == 1 and "base has changed or gone" in outcome.err

    assert "weights of step 2" in manyheads(*command, "train.steps=6", before=diverging_at(3, 4)).err
    scores = Translator(RUN).score(pairs_in(small.parent / "valid"))
    loss = -sum(each.log_probability for each in scores) / sum(each.tokens for each in scores)
    assert loss == pytest.approx(metric(RUN, "valid/loss")[6], rel=1e-4)


def test_steps_that_a_rollback_gave_up_are_no_divergence():
    recovered = Progress(data_fingerprint="", step=30, adam_steps=4, rollbacks=[(0, 22), (0, 25)], loss=3)
    assert recovered.divergence is None
    assert "4 of its 5 steps" in recovered.model_copy(update={"adam_steps": 1}).divergence
    assert recovered.model_copy(update={"step": 25, "adam_steps": 0}).divergence


def test_a_sparse_model_has_all_its_zeros_after_a_rollback_and_averaging(small):
    settings = "train.steps=12 train.checkpoint_every=2 train.max_skipped_steps=2 train.rollbacks=1 train.valid_beam=0"
    sparsity = "train.sparsity={share: 0.7, start: 2, end: 8, every: 2}"
    assert "Rolled back" in manyheads("train", small, *layout(settings), sparsity, before=diverging_at(7, 8)).err
    manyheads("average", RUN)
    assert ModelFolder(RUN / "model").card.steps == [8, 10, 12]
    matrices = [values for name, values in tensors(RUN / "model").items() if "coder." in name and values.ndim > 1]
    assert [(values == 0).mean() for values in matrices] == pytest.approx([0.7] * len(matrices), abs=0.01)


def test_a_finished_distillation_needs_its_teacher_no_more(small, trained):
    shutil.copytree(trained / "model", "teacher")
    command = ("run", small, *SHORT, "train.loss={name: distillation, teacher: teacher}", "parallel.tensor=2")
    summary = manyheads(*command).out
    shutil.rmtree("teacher")
    assert manyheads(*command).out == summary
    assert "teacher" in refused(*command, "train.steps=5")
