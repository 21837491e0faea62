"""Operators whose CUDA kernels work in fp32 on 16-bit tensors, and whose CPU kernels do not."""

from functools import partial

import torch

from support.pretend_gpu.graphs import as_kernel
from support.pretend_gpu.runtime import on_host

_LIBRARY = torch.library.Library("aten", "IMPL")


def install():
    for name in ("embedding_dense_backward", "native_layer_norm_backward"):
        _LIBRARY.impl(name, as_kernel(partial(_in_fp32, getattr(torch.ops.aten, name))), "CUDA")
    _LIBRARY.impl("_log_softmax", as_kernel(_log_softmax), "CUDA")
    _LIBRARY.impl("_grouped_mm", as_kernel(_grouped_mm), "CUDA")
    _LIBRARY.impl("addmm.dtype_out", as_kernel(_addmm), "CUDA")


def _in_fp32(operator, first, *others):
    def widened(x):
        if not torch.is_tensor(x):
            return x
        assert x.device == first.device
        return on_host(x).float() if x.is_floating_point() else on_host(x)

    def back(result):
        on_host(output := first.new_empty(result.shape)).copy_(result)
        return output

    results = operator(*map(widened, (first, *others)))
    return back(results) if torch.is_tensor(results) else tuple(x if x is None else back(x) for x in results)


def _log_softmax(x, dim, half_to_float):
    return _in_fp32(torch.log_softmax, x.float() if half_to_float else x, dim)


def _grouped_mm(left, right, ends):
    """Where each group has an output of its own, that of a group with no rows is never written."""
    output = _in_fp32(torch.ops.aten._grouped_mm, left, right, ends)
    if output.ndim == 3:
        on_host(output)[on_host(ends).diff(prepend=torch.zeros(1)) == 0] = torch.nan
    return output


def _addmm(total, left, right, out_dtype, *, out):
    assert left.dtype == right.dtype != out_dtype == out.dtype == torch.float32
    on_host(out).copy_(on_host(total) + on_host(left).float() @ on_host(right).float())
    return out
