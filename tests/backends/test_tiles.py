"""The Triton kernels of attention in tiles: their values in Triton's interpreter, and their build for an H100."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from manyheads.backends import tiles
from manyheads.backends.generic import Offsets

pytest.importorskip("triton", reason="Triton is for Linux")

ASKING = [1, 16, 7, 70, 2, 33, 0, 0]  # so some sentences span tiles, and the last are a static batch's empty ones
SEEN = [9, 1, 40, 17, 66, 3, 0, 0]


def in_a_new_process(work):
    """Triton decides as it is imported whether to interpret."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def errors(seen, window, size):
    """Of the output and of each gradient, against torch's attention on one sentence at a time in fp64."""
    torch.manual_seed(0)
    given = [torch.randn(sum(ASKING), 2, size), torch.randn(sum(seen), 2, 2 * size)]
    queries, fused = (x.requires_grad_() for x in given)
    starts = [torch.tensor(np.cumsum([0, *side]), dtype=torch.int32) for side in (ASKING, seen)]
    found = tiles.attend(queries, *fused.chunk(2, -1), Offsets(*starts, max(ASKING), max(seen), window))
    (back, ahead) = window
    outputs = []
    for q, both in zip(queries.double().split(ASKING[:-2]), fused.double().split(seen[:-2]), strict=True):
        apart = torch.arange(len(both)) - torch.arange(len(q))[:, None]
        mask = ((apart >= -back) | (back < 0)) & ((apart <= ahead) | (ahead < 0))
        by_head = (x.transpose(0, 1) for x in (q, *both.chunk(2, -1)))
        outputs.append(F.scaled_dot_product_attention(*by_head, mask).transpose(0, 1))
    expected = torch.cat(outputs)
    grad = torch.randn(found.shape)
    gradients = torch.autograd.grad(found, given, grad), torch.autograd.grad(expected, given, grad.double())
    return [
        ((one - other).norm() / other.norm()).item()
        for one, other in [(found, expected), *zip(*gradients, strict=True)]
    ]


def interpret():
    cases = [
        (SEEN, (-1, -1), 24),
        (ASKING, (-1, -1), 8),
        (ASKING, (-1, 0), 32),
        (ASKING, (3, 0), 8),
        (ASKING, (2, 2), 8),
    ]
    return [errors(*case) for case in cases]


def test_the_kernels_attend_within_sentences_as_torch_does(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert np.max(in_a_new_process(interpret)) < 2e-6


def build():
    import triton
    from triton.backends.compiler import GPUTarget

    from manyheads.backends import tile_kernels

    target = GPUTarget("cuda", 90, 32)
    built = []
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))

    class Unlaunched:
        def __init__(self, kernel):
            self._kernel = kernel

        def __getitem__(self, grid):
            return lambda *given, **options: built.append(self._kernel.warmup(*given, grid=grid, **options))

    for name in ("forward", "backward_of_queries", "backward_of_keys"):
        setattr(tile_kernels, name, Unlaunched(getattr(tile_kernels, name)))
    x = torch.zeros(100, 8, 3 * 64, dtype=torch.bfloat16, requires_grad=True)
    starts = torch.tensor([0, 100], dtype=torch.int32)
    tiles.attend(*x.chunk(3, -1), Offsets(starts, starts, 100, 100, (-1, 0))).sum().backward()
    return [(kernel.metadata.target.arch, "mma" in kernel.asm["ptx"], len(kernel.asm["cubin"]) > 0) for kernel in built]


def test_the_kernels_build_for_an_h100_and_use_its_tensor_cores(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert in_a_new_process(build) == [(90, True, True)] * 3
