"""Life inside one rank: joining the others, doing the work under a watchdog, and explaining a failure."""

import os
import re
import resource
import socket
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from manyheads.backends.choice import choose_backend, core_count
from manyheads.backends.generic import Backend
from manyheads.errors import Failure, RankCrashed, about_a_file, is_refused_write
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import Group
from manyheads.parallel.watchdog import beat, watching
from manyheads.ranks.layout import Layout
from manyheads.ranks.machine import import_modules, reuse_freed_memory
from manyheads.ranks.preflight import choose_gloo_interface
from manyheads.training.supervision import is_supervised

Result = TypeVar("Result")
RankWork = Callable[[Grid], Result]

_OF_A_LOST_PEER = "gloo|NCCL|Connection (closed|reset)"
_NO_TIMEOUT = timedelta(days=7)  # the watchdog ends a hung job instead, and can say which rank hung


@dataclass(frozen=True)
class Rank:
    """This process as a member of a job whose ranks have met."""

    number: int
    everyone: Group
    backend: Backend
    store: dist.Store  # shared by all the ranks, for the watchdog's notes
    on_hang: Callable[[Failure], None]  # called when the watchdog finds the job hung

    @classmethod
    def join(cls, address: str, seconds: float, on_hang: Callable[[Failure], None]) -> "Rank":
        """Meet the other ranks at `address`. The environment says which rank this is, as torchrun sets it."""
        ignore_renamed_collectives()
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # a gloo group has a socket for each member
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # collectives, in the record that a hang leaves
        number = int(os.environ["RANK"])
        count = int(os.environ["WORLD_SIZE"])
        local_count = int(os.environ["LOCAL_WORLD_SIZE"])
        threads = os.environ.setdefault("OMP_NUM_THREADS", str(max(core_count() // local_count, 1)))
        torch.set_num_threads(int(threads))
        backend = choose_backend(local_rank=int(os.environ["LOCAL_RANK"]))
        backend.start_rank()
        if backend.on_host:
            os.environ["DS_ACCELERATOR"] = "cpu"
            reuse_freed_memory()
        store = next(dist.rendezvous(address, number, count, timeout=timedelta(seconds=seconds)))[0]
        call = os.environ.get("MANYHEADS_CALL", "")  # torchrun's store outlives each call from Python
        # The watchdog has its own connection, since the main thread can block on the first.
        notes = dist.PrefixStore(call, store.clone())
        store = dist.PrefixStore(call, store)
        with watching(notes, number, count, seconds, on_hang):
            if count > local_count:  # beside NCCL too: saves use gloo
                choose_gloo_interface(store, number, count)
            shared = dist.PrefixStore("default_pg", store)
            dist.init_process_group(
                backend.collectives, store=shared, rank=number, world_size=count, timeout=_NO_TIMEOUT
            )
        return cls(number, Group.of_all(), backend, notes, on_hang)

    def work(self, work: RankWork[Result], layout: Layout, seconds: float, preload: Sequence[str]) -> Result:
        """Import `preload`, run `work` on the layout's grid under the watchdog, and return once all ranks finish."""
        with watching(self.store, self.number, self.everyone.size, seconds, self.on_hang):
            import_modules(preload)
            beat()
            grid = Grid.form(self.backend, layout.tensor, layout.pipeline)
            result = work(grid)
            grid.world.gather(None)  # no rank leaves while another may still talk to it
        return result


def ignore_renamed_collectives() -> None:
    """Silence torch's warnings about the old names of collectives.

    torch 2.13 renames two, and 2.12 has only the old names. DeepSpeed calls them too.
    """
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)


def as_failure(error: BaseException) -> Failure:
    """Return any error as a `Failure` to report. An unexpected one becomes a `RankCrashed` that names this rank."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError) and is_refused_write(error) and not is_supervised():  # a job can leave that node
        return about_a_file(error)
    rank = f"rank {os.environ['RANK']} on {socket.gethostname()}"
    summary = f"{rank} failed: {type(error).__name__}: {error}"
    is_an_echo = isinstance(error, dist.DistError) or re.search(_OF_A_LOST_PEER, str(error))
    needs_no_trace = isinstance(error, OSError) or "by peer" in str(error)  # thousands of ranks may say so at once
    message = summary if needs_no_trace else f"{summary}\n{traceback.format_exc().rstrip()}"
    return RankCrashed(message, [] if is_an_echo else [int(os.environ["RANK"])])
