"""What this machine offers to ranks."""

import ctypes
import gc
import importlib
import os
import platform
import threading
import time
from collections.abc import Iterable

import psutil

_M_TRIM_THRESHOLD = -1  # glibc's numbers for these parameters of `mallopt`
_M_MMAP_THRESHOLD = -3
_SPINS = 1000  # about 20 microseconds. OpenMP's default is 300,000; with far fewer, each kernel has to wake the threads


def let_waiting_threads_sleep() -> None:
    """Have torch's threads spin only briefly before they sleep. Call this before torch is imported.

    Beside other work, a thread that spins keeps the one that it waits for from a core.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))


def import_modules(names: Iterable[str]) -> None:
    """Import these modules with the garbage collector paused, since it would go through them again and again.

    Unlike the commands' `importing_quickly`, it freezes no objects, since a rank may be a user's own script.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        for name in names:
            importlib.import_module(name)
    finally:
        if was_enabled:
            gc.enable()


def end_with_parent(parent: int) -> None:
    """Start a thread that ends this process as soon as the process with id `parent` is no longer its parent."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def reuse_freed_memory(needed_bytes: int = 0) -> None:
    """Keep glibc from handing each pass's activations back to the kernel, to be faulted in again on the next.

    If the work needs over half of the machine's memory, do the opposite: what is kept would not fit.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        has_room = needed_bytes < psutil.virtual_memory().total / 2
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20 if has_room else 1 << 18)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30 if has_room else 1 << 20)
