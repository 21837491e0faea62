"""A GPU for fake tensors, which have shapes and no values; and a count of their memory and traffic."""

import weakref
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # it lets collectives take fake tensors
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from manyheads.backends.cuda import CudaBackend
from manyheads.backends.fp8 import Fp8Linear
from manyheads.backends.generic import Backend
from manyheads.backends.noise import Noise, NoiseSite
from manyheads.config.model import ModelConfig

# By collective: the argument that is whole, and how many times it goes round the ring.
_ROUNDS = {
    "allreduce_": (0, 2),
    "_reduce_scatter_base_": (1, 1),
    "_allgather_base_": (0, 1),
    "alltoall_base_": (1, 1),
}


class FakeGpu(CudaBackend):
    """The operators of an H100, on the host's device. Nothing is compiled, and all experts get as many tokens."""

    now, seconds, synchronize, seed_generator = (
        Backend.now,
        Backend.seconds,
        Backend.synchronize,
        Backend.seed_generator,
    )

    exchange = Backend.exchange
    capability = (9, 0)
    recorder = None

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def longest_packed(self, model: ModelConfig, dtype: torch.dtype) -> int:
        return 0 if self._packing_obstacle(model, dtype) else model.max_positions

    def fp8_linear(self) -> Fp8Linear:
        return Fp8Linear(emulate=True)

    def read_counts(self, counts: Tensor, rows: int) -> Any:
        bounds = np.arange(counts.shape[-1] + 1) * rows // counts.shape[-1]
        return np.broadcast_to(np.diff(bounds), counts.shape).tolist()

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
        """As on a GPU, one kernel that keeps its input. The host's takes several steps in fp32."""
        return torch.layer_norm(x, x.shape[-1:], weight)

    def _mask(self, x: Tensor, noise: Noise, place: NoiseSite, threshold: int) -> Tensor:
        return torch.empty_like(x, dtype=torch.bool)


class Meter(TorchDispatchMode):
    """Enter it within `FakeTensorMode`. A value that the host reads is 1 if it is a float, and otherwise 0."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes, self.sent_bytes = 0, 0.0
        self._bytes, self._storages = 0, weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default:
            return 1.0 if arguments[0].is_floating_point() else 0
        if operator.namespace == "c10d":
            self.sent_bytes += _sent(operator._opname, arguments)
        result = operator(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.device.type != "meta":
                self._hold(tensor.untyped_storage())
        return result

    def _hold(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        self._bytes += size
        self.peak_bytes = max(self.peak_bytes, self._bytes)


def _sent(collective: str, arguments: tuple) -> float:
    if collective == "send":
        return sum(tensor.nbytes for tensor in arguments[0])
    if collective not in _ROUNDS:
        return 0
    whole, rounds = _ROUNDS[collective]
    group = dist.ProcessGroup.unbox(next(each for each in arguments if isinstance(each, torch.ScriptObject)))
    return rounds * sum(tensor.nbytes for tensor in tree_leaves(arguments[whole])) * (1 - 1 / group.size())
