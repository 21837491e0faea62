"""`plan`: which layouts it lists, in what order, and what it says of a run."""

import math
from pathlib import Path

import pytest
from support.harness import Command, checkpoints, layout, manyheads, metric, plan, refused

from manyheads.config.loading import load_config
from manyheads.errors import UserError
from manyheads.launcher.slurm.cluster import Cluster
from manyheads.parallel.deepspeed.settings import deepspeed_settings
from manyheads.planner.candidate import Candidate
from manyheads.planner.hardware import Hardware
from manyheads.planner.memory import peak_memory, rank_memory
from manyheads.planner.ranking import fitting_layouts
from manyheads.planner.speed import least_gpu_seconds, least_step_seconds, step_speed
from manyheads.planner.workload import Workload
from manyheads.ranks.job import LocalJob
from manyheads.ranks.layout import choose_layout
from manyheads.workflow import stages


@pytest.mark.parametrize(("name", "gpus"), [("base", 1), ("3b", 32), ("100b", 1024), ("moe-54b", 64)])
def test_every_layout_listed_fits_and_is_accepted_and_the_fastest_is_first(name, gpus):
    found = plan(name, "--gpus", gpus, "--gpu", "h100")
    seconds = [entry["step_seconds"] for entry in found["layouts"]]
    assert seconds == sorted(seconds) != []
    for entry in found["layouts"]:
        assert choose_layout(load_config(name, entry["overrides"]), None, gpus).ranks == gpus
        memory = entry["memory_gib"]
        assert memory["total"] <= found["usable_gib"] < 80
        state_bytes = 8 if load_config(name).optimizer.name == "muon" else 12  # with the fp32 weights
        is_on_gpus = memory["optimizer"] * 2**30 * gpus >= state_bytes * found["parameters"]
        assert entry["offload"] or entry["pipeline"] > 1 or is_on_gpus
        assert (entry["bubble"] > 1e-9) == (entry["pipeline"] > 1)
        used = 3.5e9 if name == "moe-54b" else found["parameters"]  # by a token
        assert 6 * used * entry["tokens_per_second"] < 1.1 * 989e12 * gpus


def test_when_nothing_fits_the_fewest_gpus_that_do_are_given():
    found = plan("100b", "--gpus", 4, "--gpu-memory", 24)
    assert found["layouts"] == []
    assert plan("100b", "--gpus", found["fewest_gpus"], "--gpu-memory", 24)["layouts"]
    assert not plan("100b", "--gpus", found["fewest_gpus"] - 8, "--gpu-memory", 24)["layouts"]
    assert (
        f"the fewest that do are {found['fewest_gpus']}"
        in manyheads("plan", "100b", "--gpus", 4, "--gpu-memory", 24).out
    )


def test_the_table_says_that_it_is_estimated_and_a_slower_network_costs_time():
    assert "estimates, not measurements" in manyheads("plan", "3b", "--gpus", 32, "--gpu", "a100").out
    fast, slow = (plan("3b", "--gpus", 32, "--gpu", "a100", "--network-bandwidth", speed) for speed in (50, 1))
    assert fast["layouts"][0]["step_seconds"] < slow["layouts"][0]["step_seconds"]
    assert "name one of the GPUs" in refused("plan", "3b", "--gpus", 8, "--gpu", "abacus")


def test_a_batch_too_small_for_its_gpus_is_called_a_waste():
    eager = ("base", "train.graphs=false", "--gpus", 8, "--gpu", "h100")
    assert "for the host to launch" in manyheads("plan", *eager).out.partition("This wastes the GPUs")[2]
    wasteful, *_ = plan(*eager)["layouts"]
    replayed, *_ = plan("base", "--gpus", 8, "--gpu", "h100")["layouts"]
    assert replayed["warning"] is None and replayed["step_seconds"] < 0.7 * wasteful["step_seconds"]
    for arguments in (("base", "--gpus", 1), ("base", "train.batch_tokens=200000", "--gpus", 8)):
        best, *_ = plan(*arguments, "--gpu", "h100")["layouts"]
        assert best["warning"] is None
        assert 2 * wasteful["utilisation"] < best["utilisation"] < 0.6


def test_the_fewest_gpus_that_are_nearly_as_fast_are_named():
    found = plan("big", "--gpus", 64, "--gpu", "h100")
    fewer = found["nearly_as_fast"]

    def limit(gpus):
        return 1.1 ** math.log2(64 / gpus) * found["layouts"][0]["step_seconds"]

    assert 1 < fewer["gpus"] <= 8 and fewer["step_seconds"] <= limit(fewer["gpus"])
    assert fewer == plan("big", "--gpus", fewer["gpus"], "--gpu", "h100")["layouts"][0]
    assert plan("big", "--gpus", fewer["gpus"] - 1, "--gpu", "h100")["layouts"][0]["step_seconds"] > limit(
        fewer["gpus"] - 1
    )
    warning = manyheads("plan", "big", "--gpus", 64, "--gpu", "h100").out.partition("This wastes the GPUs")[2]
    assert f"{fewer['gpus']} GPUs would be" in warning
    assert f"{fewer['gpu_hours']:.0f} GPU-hours" in warning
    assert " ".join(fewer["overrides"]) in warning


def test_a_layout_that_is_spelt_out_in_full_is_still_called_a_waste():
    found = plan("big", *layout("tensor=1 pipeline=8 data=8"), "--gpus", 64, "--gpu", "h100")
    assert found["nearly_as_fast"]["gpus"] <= 8
    assert "in place of your keys" in found["warning"]


def test_gpus_that_are_well_used_are_not_called_a_waste():
    found = plan("11b", "--gpus", 32, "--gpu", "h100")
    assert (found["warning"], found["nearly_as_fast"], found["kept"]) == (None, None, [])


@pytest.mark.parametrize(("name", "gpus"), [("base", 1), ("3b", 24), ("moe-54b", 32)])
def test_the_shortcuts_of_the_search_change_no_estimate(name, gpus, monkeypatch):
    hardware = Hardware.of("h100", None, 8)
    work = Workload.of(load_config(name), hardware.gpu)
    estimates = fitting_layouts(work, hardware, gpus)
    assert least_gpu_seconds(work, hardware) < gpus * estimates[0].speed.step_seconds
    monkeypatch.setattr(Workload, "distinct_shares", lambda work, choice: dict.fromkeys(work.shares(choice), 1))
    for choice, memory, speed in estimates:
        assert least_step_seconds(work, choice, hardware) <= speed.step_seconds * (1 + 1e-9)
        assert sum(memory) == max(sum(rank_memory(work, choice, share)) for share in work.shares(choice))
        assert speed.step_seconds == pytest.approx(step_speed(work, choice, hardware).step_seconds)


@pytest.mark.parametrize(
    "text",
    [
        "pipeline=1 offload=false",
        "tensor=2 sequence=false zero=2 train.micro_batch_tokens=1000",
        "data=2 virtual_stages=2 activation_checkpointing=true",
        "shard_group=4 activation_gib=1.0",
        "cuts=[2,5,9]",
    ],
)
def test_every_layout_keeps_the_keys_that_the_user_set(text):
    found = plan("big", *layout(text), "--gpus", 16, "--gpu", "h100")
    assert sorted(found["kept"]) == sorted(layout(text))
    wanted = Candidate.of(load_config("big", layout(text)), 2)
    keys = [setting.partition("=")[0].partition(".")[2] for setting in found["kept"]]
    assert found["layouts"]
    for entry in filter(None, [*found["layouts"], found["nearly_as_fast"]]):
        config = load_config("big", entry["overrides"])
        choice = Candidate.of(config, choose_layout(config, None, entry["gpus"]).data)
        assert [getattr(choice, key) for key in keys] == [getattr(wanted, key) for key in keys]


def test_keys_are_kept_from_the_users_files_and_not_from_shipped_ones_or_a_runs_record(unbroken):
    Path("parent.yaml").write_text("extends: tiny\nparallel: {pipeline: 1, data: auto, timeout_seconds: 9}")
    Path("mine.yaml").write_text("extends: parent.yaml\nparallel: {zero: 1}")
    text = manyheads("plan", "mine.yaml", "--gpus=2", "--gpu=h100").out
    assert "Kept as you set them: parallel.pipeline=1 parallel.zero=1\n" in text
    found = plan(unbroken() / "config.yaml", "parallel.tensor=1", "--gpus=2", "--gpu=h100")
    assert found["kept"] == ["parallel.tensor=1"] and found["layouts"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("tensor=3", "tensor 3 x pipeline N x data N cannot be 8"),
        ("pipeline=2 zero=3", "a pipeline needs parallel.zero=1"),
        ("expert=2", "needs model.experts"),
    ],
)
def test_keys_that_allow_no_layout_are_refused_with_the_reason(text, reason):
    message = refused("plan", "base", *layout(text), "--gpus=8", "--gpu=h100")
    assert f"can keep {' '.join(layout(text))}" in message and reason in message


def test_when_kept_keys_leave_nothing_that_fits_the_plan_says_what_would():
    found = plan("11b", *layout("tensor=1 pipeline=1 data=8 zero=1"), "--gpus=8", "--gpu-memory=40")
    assert (found["layouts"], found["fewest_gpus"]) == ([], None)
    assert "No layout that keeps parallel.tensor=1" in found["warning"]
    assert "With other values for those keys, this fits: parallel.tensor=" in found["warning"]


def test_zero_3_costs_the_host_more_for_each_shard_and_so_gets_a_shard_group():
    hardware = Hardware.of("h100", None, 8)
    work = Workload.of(load_config("3b", ["parallel.zero=3", "parallel.tensor=1"]), hardware.gpu)
    over_all = Candidate(tensor=1, pipeline=1, data=512, zero=3, micro_batch_tokens=4096)
    assert step_speed(work, over_all, hardware).step_seconds > 48 * 0.07  # a layer's slicing was timed at 79 ms
    assert fitting_layouts(work, hardware, 512)[0].candidate.shard_group <= 8


def test_parallel_auto_plans_for_the_gpus_of_this_machine(small, monkeypatch):
    config = load_config(small, ["parallel=auto", "parallel.data=auto", "model.d_model=4096", "model.d_ff=65536"])
    assert stages.with_planned_layout(config, LocalJob()) == config
    monkeypatch.setattr(stages, "gpu_count", lambda: 4)
    monkeypatch.setattr(stages, "first_gpu", lambda: ("Unheard-of 9000", 16))
    planned = stages.with_planned_layout(config, LocalJob()).parallel
    assert planned.tensor * planned.pipeline * planned.data == 4
    assert planned.tensor * planned.pipeline > 1 or planned.zero == 3


def test_the_forecast_has_the_disk_the_passes_and_the_exports_of_a_run(small, unbroken):
    run = unbroken()
    found = plan(small, "--gpus=1", "--gpu=h100")["forecast"]
    sizes = [sum(path.stat().st_size for path in folder.glob("*.safetensors")) for folder in checkpoints(run)]
    assert found["checkpoint_bytes"] == pytest.approx(sizes[-1], rel=0.05)
    assert sum(sizes) + sizes[-1] < found["disk_bytes"] < 2 * (sum(sizes) + sizes[-1])
    assert found["passes"] == pytest.approx(metric(run, "train/epoch")[20], rel=0.1)
    assert found["exports"] == {"huggingface": None, "ctranslate2": None}
    unprepared = manyheads("plan", small, "data.dir=absent", "model.experts=2", "--gpus=1", "--gpu=h100").out
    assert "roughly" in unprepared and "not export to ctranslate2" in unprepared


def activations(gpu):
    """Of one layout with one micro-batch size."""
    work = Workload.of(load_config("big"), Hardware.of(gpu, None, 8).gpu)
    return peak_memory(work, Candidate.of(work.config, 1)).activations


def test_a_v100_is_planned_with_padded_attention_and_without_bf16():
    assert activations("v100") > activations("a100") == activations("h100")
    assert "has no bf16" in refused("plan", "base", "train.precision=bf16", "--gpus=1", "--gpu=v100")


def test_the_planner_counts_the_pieces_of_a_given_tokenizer(small):
    given = plan("base", f"data.tokenizer={small.parent}/data/tokenizer.model", "--gpus=1", "--gpu=h100")
    assert given["parameters"] == plan("base", "data.vocab_size=607", "--gpus=1", "--gpu=h100")["parameters"]


def test_a_cluster_files_gpu_type_gives_the_memory():
    assert Cluster(time_limit="10", gpus_per_node=4, gpu_type="a100-40g").hardware.gpu.memory == 40
    assert Cluster(time_limit="10", gpus_per_node=4, gpu_type="rtx_a1000").hardware is None


@pytest.mark.parametrize(
    "command",
    [
        "plan base --gpu h100 --gpus 1000000007",
        "plan base --gpu h100 --gpus 8 --gpus-per-node 1000000007",
        "translate model --beam 5000",
        "translate model --n-best 5000 --temperature 1",
        "translate model --data 1000000007",
        "submit base --cluster gpu --nodes 1000000007",
    ],
)
def test_a_flag_past_its_limit_is_refused_before_anything_is_loaded(command):
    outcome = Command(*command.split()).finish()
    assert outcome.code == 2 and "is not in the range 1<=x<=" in outcome.err


def test_a_huge_layout_is_refused_with_the_nearest_that_works():
    with pytest.raises(UserError, match=r"over the limit of 1,024.*\n  parallel.tensor=\d "):
        choose_layout(load_config("base", layout("tensor=1000 pipeline=1000 data=100000")), None)


def test_zero_3_reduces_no_more_than_a_layer_at_once():
    """It holds about three copies of that."""
    config = load_config("3b", ["parallel.zero=3"])
    layer = Workload.of(config, None).model.parameter_count(range(1, 2))
    assert (
        layer / 2
        < deepspeed_settings(config.parallel, config.model, None, "bf16", 8)["zero_optimization"]["reduce_bucket_size"]
        <= layer
    )
