"""What this machine offers to ranks."""

import ctypes
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import psutil

from manyheads.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def has_cuda() -> bool:
    """Call it only where the GPU will be used: a process that has asked cannot fork one that uses it."""
    import torch

    if gpu_count() and not torch.cuda.is_available():
        raise UserError(
            f"this machine has GPUs, but torch {torch.__version__} cannot use them: is the driver too old for it? "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing"
        )
    return gpu_count() > 0


def first_gpu() -> tuple[str, float]:
    """Its name and GiB, asked in another process so that this one holds no CUDA context."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_first_gpu).result()


def _first_gpu() -> tuple[str, float]:
    import torch

    properties = torch.cuda.get_device_properties(0)
    return properties.name, properties.total_memory / 2**30


def core_count() -> int:
    """The physical cores that this process may use, within a container's quota."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        usable = min(usable, max(quota // period, 1))
    return min(usable, psutil.cpu_count(logical=False) or usable)


def free_memory() -> int:
    return psutil.virtual_memory().available


def reuse_freed_memory(needed_bytes: int = 0) -> None:
    """Keep glibc from handing each pass's activations back to the kernel, to be faulted in again on the next.

    If the work needs over half of the machine's memory, do the opposite: what is kept would not fit.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        has_room = needed_bytes < psutil.virtual_memory().total / 2
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20 if has_room else 1 << 18)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30 if has_room else 1 << 20)
