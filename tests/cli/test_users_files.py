"""A command replaces only what manyheads wrote, or the one file that its user names as the output."""

import os
import resource
import shutil
import stat
from pathlib import Path

import pytest
from support.harness import (
    Command,
    everything_in,
    manyheads,
    refused,
    scores_in,
    without_slurm,
)

from manyheads.checkpoint.model_folder import ModelFolder

NAMES = "config.yaml scores.json metrics.jsonl trackers.json secrets.json translations/held-out.txt model/model.json"
NAMES += " checkpoints/notes.txt data/train-00000.tar slurm/train.sbatch slurm/site.sh test-sets/held-out.json"


def test_no_command_changes_its_own_inputs_or_a_folder_of_other_files(project, trained, imported):
    shutil.copytree(trained, "run")
    Path("terms.tsv").write_text("dog\tHund\n")
    Path("cluster.yaml").write_text("{time_limit: '60', env: {A: b}}")
    Path("link.en").symlink_to("test.en")
    Path("refs/translations").mkdir(parents=True)
    shutil.copy("test.de", "refs/translations/held-out.txt")
    for name in NAMES.split():  # a folder with each name by itself, since one refusal would hide the next
        path = Path("others", name.replace("/", "-"), name)
        path.parent.mkdir(parents=True)
        path.write_text("mine\n")
    theirs, ours = imported("bart")
    translate = ("translate", "run", "--beam=1")
    other = "others/scores.json"
    reference = "data.test.held-out.target=refs/translations/held-out.txt"
    refusals = [
        *((*translate, "--input=test.en", f"--output={name}") for name in ("test.en", "link.en", "run/config.yaml")),
        *((*translate, f"--output=run/model/{name}") for name in ("tokenizer.model", "weights-00000-000.safetensors")),
        (*translate, "--glossary=terms.tsv", "--output=terms.tsv"),
        (*translate, "--input=test.en", "--output=test.en", "--cluster=cluster.yaml"),
        ("rescore", "run", "--source=test.en", "--target=test.de", "--output=test.de"),
        ("evaluate", "run", reference, "--output=refs"),
        ("run", project, reference, "run_dir=refs"),
        *(("evaluate", "run", f"--output=others/{name}") for name in ("scores.json", "translations-held-out.txt")),
        ("prepare", project, f"data.dir={other}"),
        ("submit", project, "--cluster=cluster.yaml", "--dry-run", "run_dir=others/slurm-train.sbatch"),
        ("submit", project, "--cluster=cluster.yaml", "--dry-run", "run_dir=others/slurm-site.sh"),
        ("average", "others/model-model.json"),
        *(
            (*command, f"--output={output}")
            for output in (other, "run/model")
            for command in (
                ("branch", "run"),
                ("export", "run", "--format=ctranslate2"),
                ("prune", "run", project, "--d-ff=8"),
                ("import", theirs),
                ("extend", ours, "--token=new"),
                ("trim", ours, project),
            )
        ),
    ]
    before = everything_in(".")
    for command in refusals:
        refused(*command, before=without_slurm)
    for folder in Path("others").iterdir():
        outcome = Command("run", project, f"run_dir={folder}", "train.steps=1", "train.validate_every=0").finish()
        assert outcome.code in (0, 2), outcome.err
    now = everything_in(".")
    assert [path for path in before if now.get(path) != before[path]] == []


def test_an_output_is_neither_standard_input_nor_a_corpus_of_the_models_run(project):
    manyheads("train", project, "train.steps=1", "train.validate_every=0")
    assert "also read" in refused("translate", "runs/small", "--input=test.en", "--output=test.de")
    Path("mine").write_text("A dog.\n")
    from_mine = lambda: os.dup2(os.open("mine", os.O_RDONLY), 0)  # noqa: E731
    assert "also read" in refused("translate", "runs/small", "--output=mine", before=from_mine)


@pytest.mark.parametrize("source", [["--input=test.en"], []])
def test_a_private_file_stays_private(project, trained, source):
    Path("out").touch(0o600)
    manyheads("translate", trained, "--beam=1", "--output=out", *source, stdin="A dog.")
    assert Path("out").read_text() and stat.S_IMODE(Path("out").stat().st_mode) == 0o600


def test_an_average_by_hand_and_other_scores_and_a_users_notes_outlast_later_commands(project, trained):
    run = shutil.copytree(trained, Path("run"))
    for folder in ("model", "checkpoints/step-00000160"):
        (run / folder / "notes.txt").write_text(folder)
    manyheads("average", run, "--last=3")
    manyheads("run", run / "config.yaml")
    assert ModelFolder(run / "model").card.steps == [200, 220, 240]
    held_out = scores_in(run)["held-out"]
    manyheads("evaluate", run, "data.test={other: {source: valid.en, target: valid.de}}")
    assert scores_in(run)["held-out"] == held_out and scores_in(run)["other"]["sentences"] == 7

    manyheads("run", run / "config.yaml", "average.last=1", "train.steps=241", "train.keep_checkpoints=1")
    assert ModelFolder(run / "model").card.steps == [241] and list(scores_in(run)) == ["held-out"]
    assert sorted(path.read_text() for path in run.rglob("notes.txt")) == ["checkpoints/step-00000160", "model"]


def test_a_full_disk_is_named_in_one_line_wherever_it_is_met(small, trained):
    def room_for(size):
        return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    tune = ("train", small, f"train.init_from={trained}", "train.lora.rank=2")
    messages = {
        "frozen": refused(*tune, before=room_for(30_000)),
        "config.yaml": refused("train", small, "run_dir=other", before=room_for(2500)),
        "branch": refused("branch", trained, "--output=branch", before=room_for(30_000)),
    }
    for name, message in messages.items():
        assert name in message and "File too large. Make room" in message and message.count("\n") == 1
