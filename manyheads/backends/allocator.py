"""The settings of torch's allocator on a GPU rank."""

import os

import torch

_USERS_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def use_expandable_segments() -> None:
    """Let the allocator grow its segments, unless the user has configured it.

    The shapes of packed tokens change with every pass, which leaves segments of fixed sizes full of unusable gaps.
    """
    if any(os.environ.get(name) for name in _USERS_VARIABLES):
        return
    # torch reads those variables once, on the allocator's first use, and a user's module may have caused that already.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
