"""The machines that a run is planned for."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from manyheads.backends.gpus import GPUS, Gpu, find_gpu
from manyheads.errors import UserError
from manyheads.planner.rates import Rates, read_rates

_RESERVED_GIB = 2  # for CUDA's context and NCCL's buffers
_USABLE = 0.92  # of the rest, after the allocator's fragments


@dataclass(frozen=True)
class Hardware:
    """The machines to plan for: a kind of GPU, its count in a node, the network, and the rates that they achieve."""

    gpu: Gpu
    gpus_per_node: int = 8
    network_bandwidth: float = 25  # GB/s each way, for each GPU, between nodes
    rates: Rates = field(default_factory=Rates)

    @classmethod
    def of(
        cls,
        name: str | None,
        memory: float | None,
        gpus_per_node: int,
        link: float | None = None,
        network: float | None = None,
    ) -> Self:
        """Return the hardware with the named GPU. `memory` in GiB, and `link` and `network` in GB/s, replace its
        figures.

        A GPU of an unknown kind needs its memory given, and is taken to be as fast as an A100.
        """
        known = find_gpu(name or "")
        if not known and not memory:
            raise UserError(f"name one of the GPUs {', '.join(GPUS)}, or give the GPU's memory in GiB")
        gpu = known or GPUS["a100"]._replace(has_fp8=True)  # if it has none, the job says so as it starts
        gpu = gpu._replace(memory=memory or gpu.memory, link_bandwidth=link or gpu.link_bandwidth)
        return cls(gpu, gpus_per_node, network or cls.network_bandwidth)

    @classmethod
    def measured(
        cls,
        path: Path,
        name: str | None,
        memory: float | None,
        gpus_per_node: int,
        link: float | None = None,
        network: float | None = None,
    ) -> Self:
        """Return the GPU of a file of rates, with those rates. They say nothing of another kind, so that is refused."""
        file = read_rates(path)
        of_file = cls.of(file.gpu, memory or file.gpu_memory, gpus_per_node, link, network)
        if name is None:
            return replace(of_file, rates=file.rates)
        named = cls.of(name, memory, gpus_per_node, link, network)
        if (named.gpu.teraflops, named.gpu.memory_bandwidth) != (of_file.gpu.teraflops, of_file.gpu.memory_bandwidth):
            raise UserError(
                f"{path} was measured on {file.gpu}, which is not --gpu {name}. Leave out --gpu to plan for the "
                "file's GPU, or leave out --rates"
            )
        return replace(named, rates=file.rates)

    @property
    def usable_bytes(self) -> float:
        """The bytes of one GPU's memory that tensors can fill."""
        return (self.gpu.memory - _RESERVED_GIB) * _USABLE * 2**30
