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
from manyheads.backends.exchange import Wait, done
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
    """A backend with the operators of an H100, on the host's device.

    Nothing is compiled, and all experts get as many tokens.
    """

    now = Backend.now
    seconds = Backend.seconds
    synchronize = Backend.synchronize
    seed_generator = Backend.seed_generator
    exchange = Backend.exchange
    capability = (9, 0)
    recorder = None

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def longest_packed(self, model: ModelConfig, dtype: torch.dtype) -> int:
        return 0 if self._packing_obstacle(model, dtype) else model.max_positions

    def fp8_linear(self) -> Fp8Linear:
        return Fp8Linear(emulate=True)

    def read_counts(self, counts: Tensor, rows: int) -> list[Any]:
        """Return made-up counts of this shape, which divide `rows` as evenly as they can."""
        bounds = np.arange(counts.shape[-1] + 1) * rows // counts.shape[-1]
        return np.broadcast_to(np.diff(bounds), counts.shape).tolist()

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
        """Stand in for a GPU's RMS norm, with one kernel that keeps its input. The host's takes several in fp32."""
        return torch.layer_norm(x, x.shape[-1:], weight)

    def begin_offload(self, flat: Tensor) -> tuple[Tensor, Wait]:
        """Stand in for the host's memory with the meta device, whose tensors are not counted."""
        return torch.empty_like(flat, device="meta"), done

    def begin_reload(self, flat: Tensor) -> tuple[Tensor, Wait]:
        return torch.empty_like(flat, device=self.device), done

    def _mask(self, x: Tensor, noise: Noise, place: NoiseSite, threshold: int) -> Tensor:
        return torch.empty_like(x, dtype=torch.bool)


class Meter(TorchDispatchMode):
    """A dispatch mode that counts the peak bytes of the tensors made within it, and the bytes sent to other ranks.

    Enter it within `FakeTensorMode`. A value that the host reads is 1 if it is a float, and otherwise 0.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self.sent_bytes = 0.0
        self._bytes = 0
        self._storages = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default:
            return 1.0 if arguments[0].is_floating_point() else 0
        if operator.namespace == "c10d":
            self.sent_bytes += _sent(operator._opname, arguments)
        result = operator(*arguments, **(options or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.device.type != "meta":
                self._hold(tensor.untyped_storage())
        return result

    def _hold(self, storage: torch.UntypedStorage) -> None:
        """Count a storage's bytes from now until it is freed, unless it is counted already."""
        if storage not in self._storages:
            self._storages.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        """Add `size` bytes, which may be negative, to those in use, and raise the peak to match."""
        self._bytes += size
        self.peak_bytes = max(self.peak_bytes, self._bytes)


def _sent(collective: str, arguments: tuple) -> float:
    """Return the bytes that this rank sends in one call of a c10d operator, if collectives go round a ring."""
    if collective == "send":
        return sum(tensor.nbytes for tensor in arguments[0])
    if collective not in _ROUNDS:
        return 0
    whole, rounds = _ROUNDS[collective]
    boxed_group = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
    ranks = dist.ProcessGroup.unbox(boxed_group).size()
    whole_bytes = sum(tensor.nbytes for tensor in tree_leaves(arguments[whole]))
    return rounds * whole_bytes * (1 - 1 / ranks)
