"""Life inside one rank: joining the others, doing the work under a watchdog, and explaining a failure."""

import os
import socket
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from manyheads.errors import Failure, RankCrashed
from manyheads.launcher.layout import Layout
from manyheads.launcher.machine import core_count, has_cuda, reuse_freed_memory
from manyheads.launcher.preflight import choose_gloo_interface
from manyheads.parallel.grid import Grid
from manyheads.parallel.watchdog import watching

Result = TypeVar("Result")
Work = Callable[[Grid], Result]

_NO_TIMEOUT = timedelta(days=7)  # the watchdog ends a hung job instead, and can say which rank hung


@dataclass(frozen=True)
class Rank:
    number: int
    count: int
    device: torch.device
    store: Any
    on_hang: Callable[[Failure], None]

    @classmethod
    def join(cls, address: str, seconds: float, on_hang: Callable[[Failure], None]) -> "Rank":
        """Meet the other ranks at `address`. The environment says which rank this is, as torchrun sets it."""
        from accelerate import PartialState

        number, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        on_gpu = has_cuda()
        threads = os.environ.setdefault(
            "OMP_NUM_THREADS", str(max(core_count() // int(os.environ["LOCAL_WORLD_SIZE"]), 1))
        )
        torch.set_num_threads(int(threads))
        if not on_gpu:
            os.environ["DS_ACCELERATOR"] = "cpu"
            reuse_freed_memory()
        store = next(dist.rendezvous(address, number, count, timeout=timedelta(seconds=seconds)))[0]
        notes = store.clone()  # its own connection, since the main thread can block on the first
        with watching(notes, number, count, seconds, lambda message: on_hang(Failure(message))):
            if count > int(os.environ["LOCAL_WORLD_SIZE"]):  # beside NCCL too: saves use gloo
                choose_gloo_interface(store, number, count)
            backend, shared = "nccl" if on_gpu else "gloo", dist.PrefixStore("default_pg", store)
            dist.init_process_group(backend, store=shared, rank=number, world_size=count, timeout=_NO_TIMEOUT)
            device = PartialState(cpu=not on_gpu).device
        return cls(number, count, device, notes, on_hang)

    def work(self, work: Work[Result], layout: Layout, seconds: float) -> Result:
        with watching(self.store, self.number, self.count, seconds, lambda message: self.on_hang(Failure(message))):
            grid = Grid.form(self.device, layout.tensor, layout.pipeline)
            result = work(grid)
            grid.world.gather(None)  # no rank leaves while another may still talk to it
        return result


def as_failure(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    rank = f"rank {os.environ['RANK']} on {socket.gethostname()}"
    summary = f"{rank} failed: {type(error).__name__}: {error}"
    return RankCrashed(summary if isinstance(error, OSError) else f"{summary}\n{traceback.format_exc().rstrip()}")
