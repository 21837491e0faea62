"""Builds the C++ files of this folder for this CPU, once, into the cache, and calls its functions."""

import ctypes
import hashlib
import logging
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manyheads.files import cache_folder

log = logging.getLogger(__name__)

SUFFIXES = {torch.float32: "fp32", torch.bfloat16: "bf16"}
_C_TYPES: dict[type, Any] = {int: ctypes.c_long, bool: ctypes.c_long, float: ctypes.c_float}  # the rest are addresses
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
# For AMD's cores, GCC would fuse a product and a sum in some loops only. A row would then round by its place in a tile.
_FLAGS.append("--param=avoid-fma-max-bits=0")


@cache
def load_library() -> ctypes.CDLL | None:
    """Return the library of kernels, which is built first if the cache lacks it, or None if that cannot be done."""
    compiler = [os.environ.get("CXX", "g++"), *_FLAGS]
    sources = sorted(Path(__file__).parent.glob("*.cpp"))
    headers = sorted(Path(__file__).parent.glob("*.h"))
    try:
        # The compiler's macros name its version and this CPU's instructions: unlike nodes may share the cache.
        macros = subprocess.run([*compiler, "-dM", "-E", "-xc++", os.devnull], capture_output=True, check=True).stdout
        key = hashlib.sha256(b"\n".join([*sorted(macros.splitlines()), *map(str.encode, _FLAGS)]))
        key.update(b"".join(path.read_bytes() for path in (*sources, *headers)))
        built = cache_folder() / "kernels" / f"{key.hexdigest()[:16]}.so"
        if not built.exists():
            built.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=built.parent) as scratch:  # other ranks may be building it too
                subprocess.run([*compiler, *sources, "-o", f"{scratch}/new.so"], capture_output=True, check=True)
                Path(scratch, "new.so").replace(built)
        return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error if isinstance(error, OSError) else f"{compiler[0]} failed"
        log.info("Running without the fused CPU kernels, which need g++ and a cache to write to: %s", reason)
        return None


def has_kernel(kernel: str, dtype: torch.dtype) -> bool:
    """Return whether the library has this kernel for this type.

    Some are built only for a CPU with certain instructions.
    """
    return dtype in SUFFIXES and hasattr(load_library(), f"{kernel}_{SUFFIXES[dtype]}")


def constant(name: str) -> int:
    """Return a size that the kernels were built with, which depends on this CPU's instructions."""
    library: Any = load_library()
    return ctypes.c_long.in_dll(library, name).value


def call(kernel: str, first: Tensor, *others: Tensor | bytes | int | float | None) -> None:
    """Run the kernel of this name for the type of `first`, on all the arguments.

    It gets a tensor's address, an int as a long and a float as a float.
    """
    arguments = (first, *others)
    function = _function(kernel, first.dtype, tuple(map(type, arguments)))
    function(*[argument.data_ptr() if isinstance(argument, Tensor) else argument for argument in arguments])


@cache
def _function(kernel: str, dtype: torch.dtype, types: tuple[type, ...]) -> Any:
    """Return the C function of a kernel for `dtype`, declared for arguments of these Python types."""
    library: Any = load_library()
    c_types = [_C_TYPES.get(python_type, ctypes.c_void_p) for python_type in types]
    suffix = "bits" if dtype == torch.uint8 else SUFFIXES[dtype]
    return ctypes.CFUNCTYPE(None, *c_types).in_dll(library, f"{kernel}_{suffix}")
