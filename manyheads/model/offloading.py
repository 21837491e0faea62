"""Layers' activations, kept on the host between their forward and their backward pass.

A layer's go out while the next layer runs, and come back while that one runs backward. So the device holds those of
about two layers.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from manyheads.backends.exchange import Wait, done
from manyheads.backends.generic import Backend


class _Memory:
    """The whole storage of some saved tensors, which is on the device, on the host, or on its way."""

    def __init__(self, tensor: Tensor, backend: Backend) -> None:
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._backend = backend
        self._on_device: Tensor | None = tensor.detach().as_strided((size,), (1,), 0)
        self._on_host: Tensor | None = None
        self._wait: Wait = done

    def begin_to_leave(self) -> None:
        assert self._on_device is not None
        self._on_host, self._wait = self._backend.begin_offload(self._on_device)

    def leave(self) -> None:
        self._wait()
        self._on_device = None

    def begin_to_return(self) -> None:
        if self._on_device is None:
            assert self._on_host is not None
            self._on_device, self._wait = self._backend.begin_reload(self._on_host)
            self._on_host = None

    def values(self) -> Tensor:
        """Return the flat values on the device, once they are there."""
        self.begin_to_return()
        self._wait()
        self._wait = done
        assert self._on_device is not None
        return self._on_device

    def __del__(self) -> None:
        """Wait for any copy, since the device's memory may now be used again."""
        self._wait()


class _Saved(NamedTuple):
    """A tensor that the backward pass needs, as a view of its memory."""

    memory: _Memory
    view: tuple  # the arguments of `as_strided`


class Offloading:
    """The offloading of one stack's layers in one forward pass. Call `finish` after the last of them."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self._backend = backend
        self._device = device
        self._leaving: list[_Memory] = []  # those of the latest layer

    @contextmanager
    def of_layer(self, staying: Iterable[object]) -> Iterator[None]:
        """Offload what autograd saves within the block, but for these tensors, such as weights, which outlive it."""
        kept = {tensor.untyped_storage()._cdata for tensor in staying if isinstance(tensor, Tensor)}
        memories: dict[tuple, _Memory] = {}
        needed_next = [weakref.ref(memory) for memory in self._leaving]

        def pack(tensor: Tensor) -> Tensor | _Saved:
            storage = tensor.untyped_storage()._cdata
            if storage in kept or tensor.device != self._device or tensor.numel() <= 1:
                return tensor.detach()
            if (storage, tensor.dtype) not in memories:
                memories[storage, tensor.dtype] = _Memory(tensor, self._backend)
            return _Saved(memories[storage, tensor.dtype], (tensor.shape, tensor.stride(), tensor.storage_offset()))

        def unpack(saved: Tensor | _Saved) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            values = saved.memory.values().as_strided(*saved.view)
            while needed_next:
                if memory := needed_next.pop()():
                    memory.begin_to_return()
            return values

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
        self.finish()
        self._leaving = list(memories.values())
        memories.clear()  # autograd keeps the hooks, and each memory must go as soon as it has been used
        for memory in self._leaving:
            memory.begin_to_leave()

    def finish(self) -> None:
        """Let the latest layer's activations leave the device, once they have been copied."""
        for memory in self._leaving:
            memory.leave()
        self._leaving = []
