"""A pretend H100 for a CPU build of torch, so that the code which a GPU runs can be tested with none.

Its tensors hold real values, in the host's memory. It refuses what CUDA and NCCL refuse, and knows what would make
the host wait. It captures and replays graphs, and counts launches. It says nothing of speed,
of memory, of races between streams, or of the real kernels.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from filelock import FileLock


def install():
    """Call it before torch is imported, which looks for CUDA's hooks once."""
    assert "torch" not in sys.modules
    device = ctypes.CDLL(str(_built()), ctypes.RTLD_GLOBAL)

    import torch

    from support.pretend_gpu import accumulation, flash, graphs, nccl, runtime

    runtime.install(device)
    graphs.install(device)
    nccl.install()
    flash.install()
    accumulation.install()

    from manyheads.backends import cuda
    from manyheads.ranks import local_ranks

    # Layers are traced as for Inductor, and their graphs then run with values. `inductor.py` takes them further.
    cuda.by_inductor = cuda.compile_for_any_shape
    cuda.compile_for_any_shape = partial(torch.compile, dynamic=True, backend="aot_eager_decomp_partition")
    cuda.CudaBackend.timed_size = 64  # a GPU's would take this CPU seconds, at every log
    cuda.real_kernel_seconds_of = cuda.CudaBackend.kernel_seconds_of
    # All routes are taken to be as fast, so a run keeps the first that is right: the one that a GPU is likely to.
    cuda.CudaBackend.seconds_of = cuda.CudaBackend.kernel_seconds_of = lambda backend, work: 1.0
    local_ranks.gpu_count = lambda: 0  # this device survives a fork, and a spawned rank would not have it


def _built():
    source = Path(__file__).with_name("device.cpp")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    sources = b"".join(path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h"))))
    key = hashlib.sha256(sources + f"{torch} {importlib.metadata.version('torch')}".encode()).hexdigest()
    built = Path(__file__).with_name("__pycache__") / f"device-{key[:16]}.so"
    built.parent.mkdir(exist_ok=True)
    with FileLock(built.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=built.parent) as scratch:
        if not built.exists():
            linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
            command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", source, *linking]
            subprocess.run([*command, "-o", f"{scratch}/new.so"], check=True)
            Path(scratch, "new.so").replace(built)
    return built
