"""What manyheads makes of its surroundings: the names of GPUs, SLURM's variables, and the version of torch."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.harness import ROOT
from torch.distributed.launcher.api import LaunchConfig

from manyheads import memory
from manyheads.backends.gpus import find_gpu
from manyheads.launcher.slurm.environment import environment

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("name", "memory", "teraflops"),
    [
        *((name, 40, 312) for name in ("a100-40g", "a100_40", "NVIDIA A100-SXM4-40GB", "A100-PCIE-40GB", "a10040gb")),
        *((name, 80, 312) for name in ("a100", "a100l", "NVIDIA A100 80GB PCIe", "nvidia_a100-sxm4-80gb", "a100sxm4")),
        *((name, 16, 125) for name in ("v100-16gb", "Tesla V100-SXM2-16GB", "v100_16")),
        ("Tesla V100S-PCIE-32GB", 32, 125),
        ("NVIDIA H100 80GB HBM3", 80, 989),
        ("NVIDIA H100 PCIe", 80, 756),
        ("NVIDIA H100 NVL", 93, 835),
        ("NVIDIA GH200 480GB", 95, 989),
        ("h200-141gb", 140, 989),
        ("a100_1g.5gb", 5, 312 / 7),
        ("nvidia_h100_80gb_hbm3_3g.40gb", 40, 989 * 3 / 7),
    ],
)
def test_a_gpu_is_known_by_its_name(name, memory, teraflops):
    assert find_gpu(name)[:2] == pytest.approx((memory, teraflops))


@pytest.mark.parametrize("name", ["NVIDIA RTX A1000", "rtx_a1000_8gb", "NVIDIA A10", "NVIDIA L40", "NVIDIA H20", ""])
def test_a_name_that_only_contains_anothers_is_unknown(name):
    assert find_gpu(name) is None


def test_inherited_variables_serve_only_where_the_cluster_file_is_silent(monkeypatch):
    kept = ["SBATCH_ACCOUNT", "SBATCH_RESERVATION", "SLURM_CONF", "SLURM_CONF_SERVER", "NCCL_DEBUG"]
    dropped = ["SBATCH_PARTITION", "SBATCH_TIMELIMIT", "SBATCH_MEM_PER_CPU", "SBATCH_QOS", "SBATCH_OPEN_MODE"]
    dropped += ["SBATCH_WAIT", "SLURM_MEM_PER_CPU", "SLURM_ARRAY_TASK_ID", "SRUN_CPUS_PER_TASK", "SQUEUE_PARTITION"]
    for name in kept + dropped:
        monkeypatch.setenv(name, "1")
    left = environment(["--partition", "--time", "--mem", "-q", "--open-mode"])
    assert [name for name in kept + dropped if name in left] == kept


def test_the_bounds_on_torch_leave_out_the_versions_known_to_do_harm(monkeypatch):
    dependencies = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (bounds,) = (each.specifier for each in dependencies if each.name == "torch")
    assert list(bounds.filter(["2.11.0", "2.12.0", "2.13.0", "2.14.0"])) == ["2.12.0", "2.13.0", "2.14.0"]
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "77")  # how our batch scripts give a save its time
    assert LaunchConfig(1, 1, 1).shutdown_timeout == 77


@pytest.mark.parametrize(
    ("own", "folder", "names", "cache"),
    [
        ("0::/job/step/task", "job", ("memory.max", "memory.current"), "inactive_file"),
        ("4:memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_active_file"),
    ],
)
def test_free_memory_is_within_the_jobs_limit(monkeypatch, own, folder, names, cache):
    group = Path("groups", folder)
    (group / "step").mkdir(parents=True)
    for name, content in zip((*names, "memory.stat"), ("9000", "7000", f"anon 6500\n{cache} 500"), strict=True):
        (group / name).write_text(f"{content}\n")
    (group / "step" / names[0]).write_text("max\n")
    Path("own").write_text(f"2:cpu:/\n{own}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", Path("own"))
    monkeypatch.setattr(memory, "_ALL_GROUPS", Path("groups"))
    assert memory.free_memory() == 2500
