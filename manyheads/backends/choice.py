"""Which devices this machine has, and the backend for them. Nothing here imports torch until it is asked."""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from manyheads.errors import UserError

if TYPE_CHECKING:
    import torch

    from manyheads.backends.generic import Backend


def choose_backend(device: "str | torch.device | None" = None, local_rank: int = 0) -> "Backend":
    """Return the fastest backend for a device: by default this rank's GPU, or the CPU if there are none.

    A process that has called this cannot fork one that uses the GPU.
    """
    import torch

    from manyheads.backends.cpu.fused import fastest_cpu_backend
    from manyheads.backends.generic import Backend

    named = os.environ.get("MANYHEADS_BACKEND", "")
    if named not in ("", "generic"):
        raise UserError(f"MANYHEADS_BACKEND={named} must be generic, or not set")
    if device is None and working_gpu_count() < gpu_count():
        raise UserError(
            f"this machine has GPUs, but torch {torch.__version__} cannot use them: is the driver too old for it? "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing"
        )
    device = torch.device(device or _default_device(local_rank))
    if device.type == "cuda":
        from manyheads.backends.cuda import CudaBackend, SharedGpuBackend

        return SharedGpuBackend(device) if _sharing() else CudaBackend(device)
    return fastest_cpu_backend() if device.type == "cpu" and not named else Backend(device)


def _default_device(local_rank: int) -> str:
    """Return the name of this rank's GPU, which is the first if ranks share one, or `cpu` if there are none."""
    if not gpu_count():
        return "cpu"
    return "cuda:0" if _sharing() else f"cuda:{local_rank}"


def core_count() -> int:
    """Return the count of physical cores that this process may use, within a container's quota."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        usable = min(usable, max(quota // period, 1))
    return min(usable, psutil.cpu_count(logical=False) or usable)


def cpu_has_bf16() -> bool:
    """Return whether this CPU has instructions that multiply matrices in bf16, and torch can use them."""
    import torch

    capabilities: Any = torch.cpu.get_capabilities() if torch.backends.mkldnn.is_available() else {}
    return bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))


def gpu_count() -> int:
    """Return the count of this machine's GPUs, or the count of ranks that are to share the first, if that is set."""
    import torch

    if not torch.cuda.device_count():
        return 0
    return _sharing() or torch.cuda.device_count()


def working_gpu_count() -> int:
    """Return `gpu_count()`, or 0 if torch cannot use the GPUs."""
    import torch

    return gpu_count() if torch.cuda.is_available() else 0


def first_gpu() -> tuple[str, float]:
    """Return the first GPU's name and GiB of memory. Another process asks, so that this one holds no CUDA context."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_first_gpu).result()


def _first_gpu() -> tuple[str, float]:
    """Return the first GPU's name and GiB of memory, asked in this process."""
    import torch

    properties = torch.cuda.get_device_properties(0)
    return properties.name, properties.total_memory / 2**30


def _sharing() -> int:
    """Return the count of ranks that `MANYHEADS_SHARE_GPU` puts on one GPU, or 0 if it is not set."""
    ranks = os.environ.get("MANYHEADS_SHARE_GPU") or "0"
    if not ranks.isdecimal():
        raise UserError(f"MANYHEADS_SHARE_GPU={ranks} must be a count of ranks, such as 2")
    return int(ranks)
