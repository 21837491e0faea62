"""What `submit` learns from the planner before it queues a job."""

from pathlib import Path

import pytest
from support.harness import layout, manyheads, plan, refused, without_slurm

from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.loading import load_config


@pytest.fixture
def large(project):
    Path("large.yaml").write_text("extends: 11b\ndata: {source_lang: en, target_lang: de, train: [{synthetic: train}]}")
    Path("cluster.yaml").write_text("time_limit: 1-0\ngpus_per_node: 8\ngpu_type: nvidia_a100")
    return "submit", "large.yaml", "--cluster", "cluster.yaml", "--nodes", 2, "--dry-run"


def test_submit_refuses_a_layout_that_will_not_fit_unless_forced(large):
    message = refused(*large, before=without_slurm)
    assert all(words in message for words in ("estimated", "Try parallel.tensor=", "--force"))
    manyheads(*large, "--force", before=without_slurm)


def test_submits_advice_keeps_the_keys_that_the_user_set(large):
    message = refused(*large, "parallel.pipeline=1", "parallel.tensor=1", before=without_slurm)
    assert "Try parallel.tensor=1 parallel.pipeline=1 " in message
    assert "which keeps parallel.tensor=1 parallel.pipeline=1." in message


@pytest.mark.parametrize("overrides", [(), ("parallel=auto",)])
def test_submit_warns_once_of_a_batch_that_wastes_the_gpus(large, overrides):
    Path("large.yaml").write_text(Path("large.yaml").read_text().replace("11b", "base"))
    said = manyheads(*large, *overrides, before=without_slurm).err
    assert said.count("This wastes the GPUs") == 1
    assert "these 16: an estimated" in said


def test_a_model_that_only_zero_3_made_fit_is_split_for_evaluation(large):
    manyheads(*large, "parallel.zero=3", "data.valid.synthetic=valid", before=without_slurm)
    script = Path("runs/large/slurm/evaluate.sbatch").read_text()
    assert "--gres=gpu:nvidia_a100:4" in script
    assert "--tensor 1 --pipeline 4" in script


def test_the_papers_ablations_are_one_sweep(project):
    Path("mine.yaml").write_text("extends: base\ndata: {source_lang: en, target_lang: de, train: [{synthetic: train}]}")
    Path("cluster.yaml").write_text("time_limit: 1-0")
    manyheads(
        "submit",
        "mine.yaml",
        "--sweep",
        "paper-ablations",
        "--cluster",
        "cluster.yaml",
        "--dry-run",
        before=without_slurm,
    )
    configs = {
        path.parent.name: RunFolder(path.parent).read_config() for path in Path("runs/mine").glob("*/config.yaml")
    }
    assert len({(config.model, config.train) for config in configs.values()}) == 20
    assert (configs["heads-32"].model.key_size, configs["d_k-16"].model.value_size) == (16, 64)
    assert configs["big"].model == load_config("big").model


def test_submit_gives_a_trillion_parameters_nodes_enough_to_be_scored_and_warns_of_the_disk(large):
    Path("large.yaml").write_text(Path("large.yaml").read_text().replace("11b", "moe-1t"))
    split = layout("tensor=2 pipeline=8 expert=128 train.micro_batch_tokens=2048 data.valid.synthetic=valid")
    assert "Checkpoints may take 71.1 TB more" in manyheads(*large, "--nodes", 512, *split, before=without_slurm).err
    script = Path("runs/large/slurm/evaluate.sbatch").read_text()
    assert "--nodes=8\n" in script and 'on_all_nodes 8 evaluate "$run" --tensor 2 --pipeline 32' in script


def test_parallel_auto_takes_the_plans_first_choice(large):
    first = plan("large.yaml", "parallel.tensor=4", "--gpus", 16, "--gpu", "a100")["layouts"][0]["overrides"]
    assert "parallel.tensor=4" in first
    manyheads(*large, "parallel.tensor=4", "parallel=auto", before=without_slurm)
    assert RunFolder(Path("runs/large")).read_config() == load_config("large.yaml", first)
