"""The operators of flash attention and of our tiles, by their definition, with the kernels' demands on arguments.

`tests/backends/test_tiles.py` runs the tiles' real kernels in Triton's interpreter, which is too slow to train with.
"""

from itertools import pairwise

import torch

from manyheads.backends import tiles
from support.pretend_gpu.graphs import as_kernel
from support.pretend_gpu.runtime import on_host

_LIBRARY = torch.library.Library("aten", "IMPL")


def install():
    _LIBRARY.impl("_flash_attention_forward", as_kernel(_forward), "CUDA")
    _LIBRARY.impl("_flash_attention_backward", as_kernel(_backward), "CUDA")
    tiles.forward.register_kernel("cuda", as_kernel(tiles_forward))
    tiles.backward.register_kernel("cuda", as_kernel(_tiles_backward))


def tiles_forward(q, k, v, q_starts, k_starts, back, ahead):
    window = {"window_size_left": back, "window_size_right": ahead}
    return _forward(q, k, v, q_starts, k_starts, len(q), len(k), 0, False, False, **window)[:2]


def _tiles_backward(q, k, v, q_starts, k_starts, output, lse, grad, back, ahead):
    window = {"window_size_left": back, "window_size_right": ahead}
    return _backward(grad, q, k, v, output, lse, q_starts, k_starts, len(q), len(k), 0, False, **window)


def _sentences(q, k, q_starts, k_starts, longest_q, longest_k, causal, window_size_left, window_size_right):
    """Each one's queries and keys, as slices, and its weights [heads, queries, keys]."""
    assert q_starts.dtype == k_starts.dtype == torch.int32
    assert q_starts.is_cuda and k_starts.is_cuda
    q_starts = on_host(q_starts)
    k_starts = on_host(k_starts)
    q = on_host(q).float()
    k = on_host(k).float()
    assert (q_starts[-1], k_starts[-1]) == (len(q), len(k))
    assert q_starts.diff().max() <= longest_q and k_starts.diff().max() <= longest_k
    back, ahead = (len(k) if reach in (None, -1) else reach for reach in (window_size_left, window_size_right))
    for asking, seen in zip(pairwise(q_starts.tolist()), pairwise(k_starts.tolist()), strict=True):
        asking = slice(*asking)
        seen = slice(*seen)
        if asking.start == asking.stop and seen.start == seen.stop:
            continue
        scores = torch.einsum("qhd,khd->hqk", q[asking], k[seen]) * q.shape[2] ** -0.5
        apart = torch.arange(-scores.shape[2], 0) - torch.arange(-scores.shape[1], 0)[:, None]  # the ends are aligned
        hidden = (apart < -back) | (apart > (0 if causal else ahead))
        yield asking, seen, scores.masked_fill(hidden, -torch.inf).softmax(-1)


def _forward(q, k, v, q_starts, k_starts, longest_q, longest_k, dropout, causal, debug, **options):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)
    assert q.shape[2] == v.shape[2] <= 256 and not q.shape[2] % 8 and not dropout
    for x in (q, k, v):
        assert x.is_cuda and x.stride(2) == 1 and not any(size % 16 for size in (x.data_ptr(), 2 * x.stride(1)))
    output = q.new_empty(q.shape)
    window = (options.get("window_size_left"), options.get("window_size_right"))
    assert window != (-1, -1), "torch 2.14 would give this to cuDNN, which plans anew for each count of tokens"
    for asking, seen, weights in _sentences(q, k, q_starts, k_starts, longest_q, longest_k, causal, *window):
        on_host(output)[asking] = torch.einsum("hqk,khd->qhd", weights, on_host(v)[seen].float())
    return output, q.new_empty(q.shape[1], len(q), dtype=torch.float32), *(q.new_empty(0) for _ in range(3))


def _backward(grad, q, k, v, output, lse, q_starts, k_starts, longest_q, longest_k, dropout, causal, *_, **options):
    results = [x.new_empty(x.shape) for x in (q, k, v)]
    window = (options.get("window_size_left"), options.get("window_size_right"))
    (grad_q, grad_k, grad_v) = map(on_host, results)
    scale = q.shape[2] ** -0.5
    given, queries, keys, values = (on_host(x).float() for x in (grad, q, k, v))
    for asking, seen, weights in _sentences(q, k, q_starts, k_starts, longest_q, longest_k, causal, *window):
        grad_weights = torch.einsum("qhd,khd->hqk", given[asking], values[seen])
        grad_scores = scale * weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
        grad_q[asking] = torch.einsum("hqk,khd->qhd", grad_scores, keys[seen])
        grad_k[seen] = torch.einsum("hqk,qhd->khd", grad_scores, queries[asking])
        grad_v[seen] = torch.einsum("hqk,qhd->khd", weights, given[asking])
    return tuple(results)
