"""A CPU with torch alone: bf16 where it has the instructions, oneDNN's products, and memory shared between ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from manyheads.backends.choice import cpu_has_bf16
from manyheads.backends.cpu import products
from manyheads.backends.cpu.shared_memory import SharedMemory
from manyheads.backends.exchange import Exchange
from manyheads.backends.generic import Backend, Product
from manyheads.backends.gpus import CPU_LOSS_CHUNK_LOGITS
from manyheads.backends.noise import Noise, NoiseSite, skip_ahead_mask
from manyheads.config.train import Precision

_TINY_MATRIX = 4096  # elements: oneDNN takes longer to generate code for such a product than MKL does to compute it
_OUTER_ROWS = 2048  # of a product that is added up, so that it is still in the cache then


class CpuBackend(Backend):
    """The backend for a CPU that needs no compiler."""

    loss_chunk_logits = CPU_LOSS_CHUNK_LOGITS

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        cpu: Any = torch.cpu.get_capabilities() if torch.backends.mkldnn.is_available() else {}
        self._has_amx = bool(cpu.get("amx_bf16"))
        self._has_bf16 = cpu_has_bf16()
        self._packable = {torch.float32} if cpu else set()
        # MKL, torch's choice for fp32, leaves AVX-512 unused on AMD's cores. Timing the two would not give the same
        # answer each time, and a resumed run must round as it did.
        self._by_onednn = {torch.float32} if cpu.get("avx512_f") and "AMD" in cpu["cpu_name"] else set()
        if self._has_bf16:
            self._packable.add(torch.bfloat16)
            self._by_onednn.add(torch.bfloat16)

    def exchange(self, handle: ProcessGroup) -> Exchange:
        return SharedMemory.among(handle) or Exchange(handle)

    def _fastest_precision(self, so_far: Precision | None) -> Precision:
        """Return bf16 if this CPU has instructions for it, and else fp32.

        A run that began in fp32, when that was all that `auto` meant here, stays in it.
        """
        return "bf16" if self._has_bf16 and so_far != "fp32" else "fp32"

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_tiny = x.dtype == torch.float32 and weight.numel() <= _TINY_MATRIX
        if (is_tiny or x.dtype not in self._by_onednn) and not weight.is_mkldnn:
            return super().linear(x, weight, bias)
        if torch.is_grad_enabled():
            return products.Linear.apply(x, weight, bias)
        return products.linear(x, weight, bias)

    def outer_products(self, left: Tensor, right: Tensor) -> Tensor:
        if left.dtype in self._by_onednn:
            return products.outer_products(left, right)
        return super().outer_products(left, right)

    def add_outer_products_(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        for part, columns in zip(total.split(_OUTER_ROWS), left.split(_OUTER_ROWS, dim=1), strict=True):
            part += self.outer_products(columns, right)

    def fixed_linear(self, weight: Tensor) -> Product:
        """Return `linear` with this weight laid out once for oneDNN, if its type allows.

        Each product would otherwise lay the matrix out anew, for only a few tokens.
        """
        if weight.dtype in self._packable:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
        return super().fixed_linear(weight)

    def look_up(self, weight: Tensor, ids: Tensor) -> Tensor:
        return _LookUp.apply(weight, ids)

    def noise(self, seed: int, step: int, offset: int, tokens: int) -> Noise:
        return Noise(seed, step, offset)

    def _mask(self, x: Tensor, noise: Noise, place: NoiseSite, threshold: int) -> Tensor:
        """Return which elements of x dropout keeps, from a generator: a CPU is quicker with that than with a hash."""
        return skip_ahead_mask(noise, place, len(x), x.shape[1], threshold)


class _LookUp(torch.autograd.Function):
    """An embedding look-up that sums its gradients in at least fp32.

    torch's own sums a common token's gradients in the weight's type here, and in 16 bits loses most of them.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = weight.shape
        return weight.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensors
        rows, places = ids.unique(return_inverse=True)
        exact = grad.to(torch.promote_types(grad.dtype, torch.float32))
        sums = exact.new_zeros(len(rows), grad.shape[1]).index_add_(0, places, exact)
        return grad.new_zeros(ctx.shape).index_copy_(0, rows, sums.to(grad.dtype)), None
