"""Checks of the nodes of a job that torchrun started, before step 1. Each names the node at fault."""

import logging
import os
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from manyheads.backends.choice import working_gpu_count
from manyheads.backends.generic import GENERIC, Backend
from manyheads.errors import Failure
from manyheads.parallel.grid import Grid, Group
from manyheads.parallel.watchdog import beat

log = logging.getLogger(__name__)

_PROBE_BYTES = {"gloo": 4 << 20, "nccl": 256 << 20}  # enough to fill a link, by the library that uses it
_SHARED_FOLDER_SECONDS = 65  # NFS may remember for a minute that a file was not there


def check_devices() -> None:
    """Before the ranks meet, since a node that fell back to its CPU would leave the others waiting."""
    expected = int(os.environ.get("MANYHEADS_GPUS_PER_NODE", 0))
    found = working_gpu_count()
    if (expected or found) and found < (needed := max(expected, int(os.environ["LOCAL_WORLD_SIZE"]))):
        raise Failure(f"node {socket.gethostname()} has {found} working GPUs, and the job needs {needed} on it")


def choose_gloo_interface(store: Any, rank: int, ranks: int) -> None:
    """The one that leads to the first node. By itself gloo takes the host name's address, which is often loopback."""
    if rank == ranks - 1:
        store.set("first node", socket.getaddrinfo(os.environ["MASTER_ADDR"], None)[0][4][0])
    first_node = store.get("first node").decode()
    with socket.socket(socket.AF_INET6 if ":" in first_node else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((first_node, int(os.environ["MASTER_PORT"])))  # finds the route, and sends nothing
        own = probe.getsockname()[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def check_nodes(grid: Grid, run_dir: Path) -> None:
    hosts = grid.world.gather(socket.gethostname())
    leaders = [rank for rank, local in enumerate(grid.world.gather(int(os.environ["LOCAL_RANK"]))) if local == 0]
    if len(leaders) == 1:
        return
    _check_folder(grid, run_dir, hosts, leaders)
    everyone = _bandwidth(grid.world, grid.backend)
    speeds = _node_bandwidths(grid, leaders)
    slowest = min(speeds, key=speeds.__getitem__)
    log.info(
        "Checked %d nodes: all-reduce runs at %.3g GB/s; the slowest node is %s, at %.3g GB/s to a neighbour",
        *(len(leaders), everyone, hosts[slowest], speeds[slowest]),
    )
    least = float(os.environ.get("MANYHEADS_MIN_BANDWIDTH", 0))
    if slow := [f"{hosts[rank]} ({speed:.3g} GB/s)" for rank, speed in speeds.items() if speed < least]:
        raise Failure(f"slower than the cluster file's min_bandwidth of {least:g} GB/s: node {', '.join(slow)}")


def _check_folder(grid: Grid, run_dir: Path, hosts: list[str], leaders: list[int]) -> None:
    """Every node writes a file there, and reads the first node's."""
    token, rank = grid.world.from_first(lambda: uuid.uuid4().hex), grid.world.rank
    own, first = run_dir / f".check-{token}-{rank}", run_dir / f".check-{token}-0"

    def write() -> None:
        own.write_text(token)

    def read() -> None:
        deadline = time.monotonic() + _SHARED_FOLDER_SECONDS
        while not first.exists():
            if time.monotonic() > deadline:
                raise OSError(0, "it is not shared with the first node")
            time.sleep(0.2)
            beat()

    try:
        for action in (write, read):
            problem = None
            try:
                if rank in leaders:
                    action()
            except OSError as error:
                problem = f"node {hosts[rank]} cannot use {run_dir}: {error.strerror}"
            if problems := [problem for problem in grid.world.gather(problem) if problem]:
                raise Failure("; ".join(problems))
    finally:
        with suppress(OSError):
            own.unlink()


def _node_bandwidths(grid: Grid, leaders: list[int]) -> dict[int, float]:
    """By each node's first rank, the better of its links to two neighbours: a bad node slows both, a good one one."""
    best = 0.0
    for ring in (leaders, [*leaders[1:], leaders[0]]):
        pair = Group.among([sorted(ring[start : start + 2]) for start in range(0, len(ring) - 1, 2)], GENERIC)
        best = max(best, _bandwidth(pair, grid.backend) if pair.size > 1 else 0)
    everyones = grid.world.gather(best)
    return {rank: everyones[rank] for rank in leaders}


def _bandwidth(group: Group, backend: Backend) -> float:
    """The bus bandwidth of an all-reduce in GB/s, as nccl-tests defines it. The best of a few tries."""
    probe = torch.zeros(_PROBE_BYTES[backend.collectives] // 4, device=backend.device)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        group.sum_(probe)[0].item()
        seconds.append(time.perf_counter() - start)
        beat()
    return probe.nbytes * 2 * (group.size - 1) / group.size / min(seconds) / 1e9
