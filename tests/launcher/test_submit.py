"""What `submit` does with no SLURM at hand."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from support.harness import ROOT, manyheads, refused, without_slurm

from manyheads.checkpoint.run_folder import RunFolder

NASTY = "a b 'c' \"d\" $(touch hacked) `touch hacked` %j @@{x} #;*"


def dry_run(config, *arguments, command=manyheads, **settings):
    Path("cluster.yaml").write_text(yaml.safe_dump({"time_limit": "1:00:00"} | settings))
    return command("submit", config, *arguments, "--cluster", "cluster.yaml", "--dry-run", before=without_slurm)


@pytest.fixture
def shellcheck():
    if not shutil.which("shellcheck"):
        (pytest.fail if os.environ.get("MANYHEADS_REQUIRE_SLURM") else pytest.skip)("shellcheck is not installed")

    def check(*scripts):
        outcome = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
        assert outcome.returncode == 0, outcome.stdout + outcome.stderr

    return check


@pytest.mark.parametrize("cluster", sorted((ROOT / "slurm/clusters").glob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.parametrize("more", [[], ["--sweep", "seed=1,2", f"run_dir={NASTY}"]], ids=["one run", "odd sweep"])
def test_the_example_clusters_give_scripts_that_pass_shellcheck(project, shellcheck, cluster, more):
    out = manyheads(
        "submit", project, "parallel.data=auto", *more, "--cluster", cluster, "--dry-run", before=without_slurm
    ).out
    scripts = list(Path().rglob("*.sbatch"))
    assert len(scripts) == 3
    assert all(script.read_text() in out for script in scripts)
    shellcheck(*scripts, ROOT / "slurm/by-hand.sbatch")


def test_each_job_asks_for_what_it_needs(project):
    cluster = ROOT / "slurm/clusters/gpu.yaml"
    layout = ["parallel.tensor=2", "parallel.data=auto"]
    manyheads("submit", project, *layout, "--nodes", 3, "--cluster", cluster, "--dry-run", before=without_slurm)
    prepare, train, evaluate = (
        Path(f"runs/small/slurm/{stage}.sbatch").read_text() for stage in ("prepare", "train", "evaluate")
    )
    assert "--partition=cpu" in prepare
    assert not any(word in prepare for word in ("--gres", "--constraint", "--exclusive"))
    assert all(f"#SBATCH --{line}\n" in train for line in ("nodes=3", "gres=gpu:8", "exclusive", "signal=B:USR1@300"))
    assert all(f"#SBATCH --{line}\n" in evaluate for line in ("nodes=1", "gres=gpu:2", "time=01:00:00"))


@pytest.mark.parametrize("runtime", ["apptainer", "pyxis"])
def test_paths_and_values_reach_the_command_as_text(project, runtime):
    """With a stand-in for srun that prints its arguments."""
    container = {"runtime": runtime, "image": NASTY, "mounts": [NASTY, "/b:/b"]}
    dry_run(
        project,
        f"run_dir={NASTY}",
        container=container,
        env={"ODD": f"{NASTY}\n\\"},
        setup=['srun() { printf \'%s\\0\' "$ODD" "$@"; }'],
    )
    words = subprocess.run(["bash", f"{NASTY}/slurm/prepare.sbatch"], capture_output=True, text=True).stdout.split("\0")
    assert words[0] == f"{NASTY}\n\\"
    assert words[-6:] == ["python", "-m", "manyheads", "prepare", str(Path(NASTY, "config.yaml").absolute()), ""]
    assert (
        words[2:-6]
        == {
            "apptainer": ["apptainer", "exec", f"--bind={NASTY}", "--bind=/b:/b", NASTY],
            "pyxis": [f"--container-image={NASTY}", f"--container-mounts={NASTY},/b:/b"],
        }[runtime]
    )
    assert not Path("hacked").exists()


def test_a_sweep_crosses_configs_and_values(project):
    Path("wide.yaml").write_text("extends: small.yaml\nmodel: {d_ff: 128}")
    dry_run(project, "wide.yaml", "run_dir=sweep", "--sweep", "optimizer.betas=[0.9,0.98],[0.8,0.9]")
    configs = [RunFolder(path.parent).read_config() for path in Path("sweep").glob("*/config.yaml")]
    assert sorted((config.model.d_ff, config.optimizer.betas[0]) for config in configs) == [
        (64, 0.8),
        (64, 0.9),
        (128, 0.8),
        (128, 0.9),
    ]
    assert len({config.data_dir for config in configs}) == 1
    assert "#SBATCH --array=0-3" in Path("sweep/slurm/train.sbatch").read_text()


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        (["run_dir=a\nb"], {}, "run_dir="),
        (["run_dir=a\\b"], {}, "backslash"),
        ([], {"partition": "a\n#SBATCH --x"}, "partition="),
        ([], {"partiton": "a"}, "did you mean partition"),
        ([], {"env": {"A;B": "1"}}, "A;B"),
        ([], {"sbatch": ["--nodes=3"]}, "--nodes=3 is set by manyheads"),
        ([], {"time_limit": "5"}, "leaves no time to train"),
        (["--nodes", 3, "parallel.tensor=2"], {"gpus_per_node": 2}, "is 2 ranks, but the job has 6"),
        (["data.train.0.source=absent"], {}, "there is no file"),
        (["--sweep", "data.vocab_size=400,500"], {}, "cannot differ in data.vocab_size"),
        (["--sweep", "seed=1,1"], {}, "would be called seed=1"),
        (["--sweep", "seed"], {}, "--sweep takes"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(project, arguments, settings, words):
    assert words in dry_run(project, *arguments, command=refused, **settings)
    assert not [path for path in Path().iterdir() if path.is_dir()]


def test_faults_in_the_text_and_a_missing_sbatch_are_found_before_the_queue(project):
    Path("cluster.yaml").write_text("time_limit: 1-0")
    arguments = ("submit", project, "--cluster", "cluster.yaml")
    assert "there is no sbatch here" in refused(*arguments, before=without_slurm)
    Path("train.de").write_text("one line\n")
    assert "train.de has 1 lines" in refused(*arguments, before=without_slurm)
    assert not Path("runs").exists()


def test_status_and_cancel_of_a_run_that_was_not_submitted(trained):
    out = manyheads("status", trained, before=without_slurm).out
    assert all(words in out for words in ("finished", "240 of 240", "BLEU on held-out", "tok:13a", "tokens/s"))
    assert "never submitted" in refused("cancel", trained, before=without_slurm)
    assert "not a run folder" in refused("status", "absent", before=without_slurm)


def test_the_examples_can_be_reached_by_name(project):
    assert manyheads("example", "gpu").out == (ROOT / "slurm/clusters/gpu.yaml").read_text()
    assert all(name in manyheads("example").out for name in ("by-hand", "paper-ablations", "multi30k"))
    assert "--gres=gpu:8" in manyheads("submit", project, "parallel.data=auto", "--cluster=gpu", "--dry-run").out
    assert "did you mean gpu?" in refused("submit", project, "--cluster=gpus")
