"""Process groups for the pretend device: as strict as NCCL, carried by gloo, and with a record of what was sent."""

import os
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from support.pretend_gpu import graphs
from support.pretend_gpu.runtime import on_host


class Sent(NamedTuple):
    collective: str
    ranks: list[int]
    bytes: float  # by this rank, round a ring


SENT: list[Sent] = []


class _Pending(dist.Work):
    """An exchange whose results are NaN until it is waited for."""

    def __init__(self, outputs, results):
        super().__init__()
        self._pairs = [(on_host(output), result) for output, result in zip(outputs, results, strict=True)]
        for output, _ in self._pairs:
            output.fill_(torch.nan if output.is_floating_point() else 0)

    def wait(self, timeout=None):
        while self._pairs:
            torch.Tensor.copy_(*self._pairs.pop())
        return True


class _Together(dist.Work):
    def __init__(self, parts):
        super().__init__()
        self._parts = parts

    def wait(self, timeout=None):
        return all([part.wait() for part in self._parts])


class Nccl(dist.ProcessGroup):
    library = "nccl"

    def __init__(self, options, _):
        super().__init__(options.group_rank, options.group_size)
        self._name, self._ranks = options.group_id, options.global_ranks_in_group or list(range(options.group_size))
        self._carrier = self._new_carrier(options)

    def _new_carrier(self, options):
        return dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size, options.timeout)

    def getBackendName(self):
        return self.library

    @property
    def group_name(self):
        return self._name

    def _check(self, collective, tensor):
        wanted = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        assert tensor.device == wanted, f"NCCL's {collective} got a tensor on {tensor.device}, and not on {wanted}"

    def _exchange(self, collective, share, inputs, outputs, carry):
        """`carry` works on copies of the tensors, so it is right even where they overlap."""
        for tensor in (*inputs, *outputs):
            self._check(collective, tensor)
            assert tensor.is_contiguous(), f"{collective} got a tensor that is not contiguous"
        torch.ops.pretend_gpu.launch()
        if graphs.device.pretend_is_recording():
            assert self.library == "nccl", "gloo's exchanges cannot be captured"
            held = graphs.as_captured(inputs)
            written = held if outputs is inputs else graphs.as_captured(outputs)
            graphs.Graph.open.add(lambda: self._exchange(collective, share, held, written, carry).wait())
            return _Pending([], [])
        SENT.append(Sent(collective, self._ranks, share * sum(tensor.nbytes for tensor in inputs)))
        given = [on_host(tensor).clone() for tensor in inputs]
        results = given if outputs is inputs else [torch.zeros_like(on_host(tensor)) for tensor in outputs]
        if self._carrier:
            carry(given, results).wait()
        return _Pending(outputs, results)

    def allreduce(self, tensors, options):
        share = 2 * (1 - 1 / self.size())
        return self._exchange("all_reduce", share, tensors, tensors, lambda x, _: self._carrier.allreduce(x, options))

    def broadcast(self, tensors, options):
        return self._exchange("broadcast", 1, tensors, tensors, lambda x, _: self._carrier.broadcast(x, options))

    def allgather(self, outputs, inputs, options):
        return self._exchange(
            "all_gather", self.size() - 1, inputs, outputs[0], lambda x, y: self._carrier.allgather([y], x)
        )

    def all_gather_single(self, output, shard, options):
        return self.allgather([output.view(self.size(), *shard.shape).unbind()], [shard], options)

    def reduce_scatter_single(self, shard, whole, options):
        def carry(given, results):
            return self._carrier._reduce_scatter_base(results[0], given[0], options)

        return self._exchange("reduce_scatter", 1 - 1 / self.size(), [whole], [shard], carry)

    def all_gather_single_coalesced(self, outputs, shards, options):
        torch.ops.pretend_gpu.launch()
        with nullcontext() if graphs.device.pretend_is_recording() else graphs.emulating():
            return _Together([self.all_gather_single(*pair, options) for pair in zip(outputs, shards, strict=True)])

    # Compiled graphs ask for this, with one tensor.

    def reduce_scatter_single_coalesced(self, shards, wholes, options):
        return self.reduce_scatter_single(*shards, *wholes, options)

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def alltoall_base(self, output, rows, received, sent, options):
        def carry(given, results):
            return self._carrier.alltoall_base(results[0], given[0], received, sent, options)

        return self._exchange("all_to_all", 1 - 1 / self.size(), [rows], [output], carry)

    all_to_all_single = alltoall_base

    def send(self, tensors, peer, tag):
        return self._exchange("send", 1, tensors, [], lambda x, _: self._carrier.send(x, peer, tag))

    def recv(self, tensors, peer, tag):
        return self._exchange("recv", 0, [], tensors, lambda _, y: self._carrier.recv(y, peer, tag))

    def barrier(self, opts=None):
        torch.ops.pretend_gpu.host_waits("a barrier")
        return self._exchange("barrier", 0, [], [], lambda *_: self._carrier.barrier())


class Gloo(Nccl):
    """As in a CUDA build, which takes a GPU's tensors for two collectives only."""

    library = "gloo"

    def _check(self, collective, tensor):
        assert tensor.is_cpu or collective in ("all_reduce", "broadcast"), f"gloo's {collective} got a GPU's tensor"


class Absent(Nccl):
    """The other ranks do not exist: they add nothing to a sum, and send zeros."""

    def _new_carrier(self, options):
        return None


def install():
    for group in (Nccl, Gloo, Absent):
        dist.Backend.register_backend(f"pretend_{group.__name__}", group, extended_api=True, devices=["cpu", "cuda"])
    start = dist.init_process_group
    backend_of = dist.get_backend
    object_device = distributed_c10d._get_object_coll_device

    def library_of(group=None):
        return getattr(group or dist.group.WORLD, "library", None) or backend_of(group)

    dist.init_process_group = lambda backend, **options: start(f"pretend_{backend}", **options)
    dist.get_backend = library_of
    distributed_c10d._get_object_coll_device = lambda group=None: (
        "cuda" if library_of(group) == "nccl" else object_device(group)
    )
