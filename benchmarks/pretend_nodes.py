"""A job of several nodes on this machine. Each rank is a fork, started as torchrun would, and each node has a folder
of its own for snapshots."""

import gc
import multiprocessing
import os
import shutil
import socket
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from manyheads.cli import main as manyheads


class PretendJob:
    """`before` runs first in each rank. All write their messages to `folder / "log"`."""

    def __init__(
        self,
        folder: Path,
        nodes: Sequence[str],
        ranks_a_node: int,
        arguments: Sequence[object],
        before: Callable[[], None] | None = None,
    ) -> None:
        self._folder = folder
        self._nodes = [node for node in nodes for _ in range(ranks_a_node)]  # by rank
        self._start = len(self._whole_log())
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {"WORLD_SIZE": len(self._nodes), "LOCAL_WORLD_SIZE": ranks_a_node, "OMP_NUM_THREADS": 1}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        self.ranks = []
        for rank, node in enumerate(self._nodes):
            own = {"RANK": rank, "LOCAL_RANK": rank % ranks_a_node, "SLURMD_NODENAME": node}
            own["MANYHEADS_SNAPSHOTS"] = memory_of(folder, node)
            context = multiprocessing.get_context("fork")
            self.ranks.append(context.Process(target=self._run, args=(shared | own, arguments, before)))
            self.ranks[-1].start()

    def _run(self, variables: dict, arguments: Sequence[object], before: Callable[[], None] | None) -> None:
        gc.freeze()
        os.environ.update({name: str(value) for name, value in variables.items()})
        sys.stdout = sys.stderr = (self._folder / "log").open("a", buffering=1)
        os.dup2(sys.stderr.fileno(), 2)
        if before:
            before()
        manyheads(list(map(str, arguments)))

    def _whole_log(self) -> str:
        return (self._folder / "log").read_text() if (self._folder / "log").exists() else ""

    @property
    def log(self) -> str:
        return self._whole_log()[self._start :]

    @property
    def is_running(self) -> bool:
        return all(rank.is_alive() for rank in self.ranks)

    def lose(self, node: str) -> None:
        """Kill a node's ranks, and lose what it had in its memory."""
        for rank, its_node in zip(self.ranks, self._nodes, strict=True):
            if its_node == node:
                rank.kill()
                rank.join()
        shutil.rmtree(memory_of(self._folder, node), ignore_errors=True)

    def finish(self, seconds: float = 240, grace: float = 5) -> bool:
        """Wait for the first rank to end, kill any that outlast the grace, and return whether all have succeeded."""
        wait([rank.sentinel for rank in self.ranks], seconds)
        for rank in self.ranks:
            rank.join(grace)
            rank.kill()
            rank.join()
        return not any(rank.exitcode for rank in self.ranks)


def memory_of(folder: Path, node: str) -> Path:
    return folder / "memory" / node
