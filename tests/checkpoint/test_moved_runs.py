"""A run folder works wherever it is moved or copied, and leaves the place that it came from alone."""

import shutil
from pathlib import Path

import pytest
from support.harness import (
    assert_same_state,
    everything_in,
    layout,
    manyheads,
    pairs_in,
    refused,
    saved_steps,
    scores_in,
    without_slurm,
    write_pairs,
)

from manyheads.checkpoint.run_config import load_run_config
from manyheads.data.manifest import Manifest
from manyheads.launcher.slurm.chain import Chain

SHORT = layout(
    "train.steps=4 train.checkpoint_every=2 train.validate_every=0 data.dir=null decode.beam=1 average.last=2"
)


def test_a_copy_trains_itself_and_not_its_original(project):
    manyheads("run", project, *SHORT, "run_dir=a")
    Path("a/slurm").mkdir()
    jobs = Chain(name="a", nodes=1, save_seconds=1, jobs={"train": "7"}, logs="logs", folder=str(Path("a").absolute()))
    jobs.write(Chain.file(Path("a")))
    shutil.copytree("a", "b")
    before = everything_in("a")
    manyheads("run", "b/config.yaml", "train.steps=6", "optimizer.lr=0.0001", "--change")
    assert everything_in("a") == before
    assert saved_steps(Path("b"))[-1] == 6
    assert "never submitted" in refused("cancel", "b", before=without_slurm)


@pytest.mark.parametrize("is_a_branch", [False, True])
def test_a_run_alone_on_another_machine_goes_on_to_the_same_scores(project, tmp_path_factory, monkeypatch, is_a_branch):
    manyheads("run", project, *SHORT, "train.steps=6", "run_dir=whole")
    manyheads("train", project, *SHORT, "run_dir=begun")
    if is_a_branch:
        manyheads("branch", "begun", "--output=branch")
    elsewhere = tmp_path_factory.mktemp("elsewhere") / "deeper"
    shutil.copytree("branch" if is_a_branch else "begun", elsewhere / "run")
    shutil.move("whole", elsewhere / "whole")
    monkeypatch.chdir(elsewhere)
    shutil.rmtree(project.parent)
    assert "Resuming from step 4" in manyheads("run", "run/config.yaml", "train.steps=6").err
    assert_same_state(Path("run"), Path("whole"))
    assert scores_in("run") == scores_in("whole")
    assert not project.parent.exists()


def test_a_project_that_is_moved_or_copied_whole_finds_its_data_and_its_base(project, unbroken, tmp_path_factory):
    shutil.copytree(unbroken(), "base")
    project.write_text(project.read_text().replace("samples: 0", "samples: 0, init_from: base"))
    manyheads("train", project, "train.steps=1", "train.validate_every=0")
    copy = shutil.copytree(project.parent, tmp_path_factory.mktemp("copy") / "project")
    assert "is done" in manyheads("train", copy / "small.yaml", f"run_dir={copy}/runs/small", "train.steps=1").err
    shutil.rmtree("data")
    Path("train.en").unlink()
    config = load_run_config(copy / "runs/small/config.yaml")
    assert (config.data_dir, config.data.train[0].source) == (copy / "data", copy / "train.en")


def test_a_config_that_is_copied_without_its_run_is_an_ordinary_one(unbroken):
    Path("config.yaml").write_text((unbroken() / "config.yaml").read_text().replace("steps: 20", "steps: 30"))
    config = load_run_config("config.yaml")
    assert (config.run_dir, config.train.steps) == (unbroken(), 30)


def test_a_phases_data_is_found_after_a_move_and_lists_with_like_names_stay_apart(project, tmp_path_factory):
    for folder, size in {"v1": 50, "v2": 60}.items():
        Path(folder).mkdir()
        write_pairs(Path(folder, "more"), pairs_in("train")[:size])
    phases = (f"{{after: {n}, data: {{train: [{{source: v{n}/more.en, target: v{n}/more.de}}]}}}}" for n in (1, 2))
    manyheads("train", project, *SHORT, f"phases=[{', '.join(phases)}]", "run_dir=run")
    moved = Path(shutil.move(shutil.copytree(".", tmp_path_factory.mktemp("copy") / "a"), tmp_path_factory.mktemp("b")))
    shutil.rmtree("v2")
    assert "Prepared" not in manyheads("train", moved / "run/config.yaml", "train.steps=5").err
    assert sorted(Manifest.of(folder).examples for folder in moved.glob("run/data-*")) == [50, 60]
    assert "also read" in refused("translate", "run", "--output=v1/more.de")


def test_a_runs_copy_of_a_test_set_stands_for_no_other_file(trained):
    assert "there is no file" in refused("evaluate", trained, "data.test.held-out.target=other/test.de")
