"""Checks of the nodes of a job that torchrun started, before step 1. Each names the node or the GPU at fault."""

import logging
import os
import socket
import time
import uuid
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from manyheads.backends.choice import working_gpu_count
from manyheads.backends.generic import GENERIC, Backend
from manyheads.errors import NodeFault
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import Group
from manyheads.parallel.watchdog import beat

log = logging.getLogger(__name__)

_PROBE_BYTES = {"gloo": 4 << 20, "nccl": 256 << 20}  # enough to fill a link, by the library that uses it
_SHARED_FOLDER_SECONDS = 65  # NFS may remember for a minute that a file was not there
_MOST_NAMED = 8  # slow ranks, in one message


def check_devices() -> None:
    """Fail if this node has fewer working GPUs than the job needs on it.

    Call this before the ranks meet, since a node that fell back to its CPU would leave the others waiting.
    """
    expected = int(os.environ.get("MANYHEADS_GPUS_PER_NODE", 0))
    working = working_gpu_count()
    if not (expected or working):
        return
    needed = max(expected, int(os.environ["LOCAL_WORLD_SIZE"]))
    if working < needed:
        message = f"node {socket.gethostname()} has {working} working GPUs, and the job needs {needed} on it"
        raise NodeFault(message, [int(os.environ["RANK"])], is_certain=True)


def choose_gloo_interface(store: dist.Store, rank: int, ranks: int) -> None:
    """Have gloo use the network interface that leads to the first node, unless `GLOO_SOCKET_IFNAME` is set.

    By itself gloo takes the host name's address, which is often loopback. Every rank must call this.
    """
    if rank == ranks - 1:
        socket_address = socket.getaddrinfo(os.environ["MASTER_ADDR"], None)[0][4]
        store.set("first node", str(socket_address[0]))
    first_node = store.get("first node").decode()
    with socket.socket(socket.AF_INET6 if ":" in first_node else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((first_node, int(os.environ["MASTER_PORT"])))  # finds the route, and sends nothing
        own_address = probe.getsockname()[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == own_address for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def check_nodes(grid: Grid, run_dir: Path) -> None:
    """Check that the nodes share the run folder, and time each rank's link to others. Every rank must call this."""
    hosts = grid.world.gather(socket.gethostname())
    local_ranks = grid.world.gather(int(os.environ["LOCAL_RANK"]))
    leaders = [rank for rank, local in enumerate(local_ranks) if local == 0]
    if len(leaders) == 1:
        return
    _check_folder(grid, run_dir, hosts, leaders)
    everyone = _bandwidth(grid.world, grid.backend)
    speeds = _rank_bandwidths(grid, local_ranks)
    device = "local rank" if grid.backend.on_host else "GPU"

    def named(rank: int) -> str:
        return f"node {hosts[rank]} ({device} {local_ranks[rank]}, {speeds[rank]:.3g} GB/s)"

    slowest_first = sorted(speeds, key=speeds.__getitem__)
    log.info(
        "Checked %d nodes: all-reduce runs at %.3g GB/s; the slowest to reach a neighbour is %s",
        len(leaders),
        everyone,
        named(slowest_first[0]),
    )
    least = float(os.environ.get("MANYHEADS_MIN_BANDWIDTH", 0))
    slow = [rank for rank in slowest_first if speeds[rank] < least]
    if slow:
        others = f", and {len(slow) - _MOST_NAMED} more" if len(slow) > _MOST_NAMED else ""
        names = ", ".join(map(named, slow[:_MOST_NAMED]))
        message = f"slower than the cluster file's min_bandwidth of {least:g} GB/s: {names}{others}"
        raise NodeFault(message, slow, is_certain=True)


def _check_folder(grid: Grid, run_dir: Path, hosts: list[str], leaders: list[int]) -> None:
    """Fail unless every node can write a file in the run folder, and can see the first node's file there."""
    token = grid.world.from_first(lambda: uuid.uuid4().hex)
    rank = grid.world.rank
    own_file = run_dir / f".check-{token}-{rank}"
    first_file = run_dir / f".check-{token}-0"

    def write() -> None:
        own_file.write_text(token)

    def read() -> None:
        deadline = time.monotonic() + _SHARED_FOLDER_SECONDS
        while not first_file.exists():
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
            if problems := {other: found for other, found in enumerate(grid.world.gather(problem)) if found}:
                raise NodeFault("; ".join(problems.values()), list(problems), is_certain=True)
    finally:
        with suppress(OSError):
            own_file.unlink()


def _rank_bandwidths(grid: Grid, local_ranks: list[int]) -> dict[int, float]:
    """Return each rank's speed to the same local rank of the two neighbouring nodes.

    The better of the two counts, since a bad rank slows both of its links, and only one of each neighbour's.
    """
    best = 0.0
    for local in sorted(set(local_ranks)):
        ring = [rank for rank, its_local in enumerate(local_ranks) if its_local == local]
        for pairs in _rounds_of_pairs(ring):
            pair = Group.among(pairs, GENERIC)
            if pair.exchange:
                best = max(best, _bandwidth(pair, grid.backend))
                dist.destroy_process_group(pair.exchange.handle)  # NCCL's buffers would stay on the GPU for the run
            grid.world.gather(None)  # a node's ranks take turns, since they may share one network card
            beat()
    # Where nodes differ in size, a local rank that only one of them has was not timed.
    return {rank: speed for rank, speed in enumerate(grid.world.gather(best)) if speed}


def _rounds_of_pairs(ring: list[int]) -> list[list[list[int]]]:
    """Return every pair of neighbours round a ring, in rounds within which no rank is in two pairs."""
    pairs = [list(pair) for pair in pairwise(ring)]
    rounds = [pairs[0::2], pairs[1::2]]
    if len(ring) > 2:
        closing = [ring[0], ring[-1]]
        if len(ring) % 2 == 0:
            rounds[1].append(closing)
        else:
            rounds.append([closing])
    return [pairs for pairs in rounds if pairs]


def _bandwidth(group: Group, backend: Backend) -> float:
    """Measure the bus bandwidth of the group's all-reduce in GB/s, as nccl-tests defines it. The best try counts."""
    probe = torch.zeros(_PROBE_BYTES[backend.collectives] // 4, device=backend.device)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        group.sum_(probe)[0].item()
        seconds.append(time.perf_counter() - start)
        beat()
    return probe.nbytes * 2 * (group.size - 1) / group.size / min(seconds) / 1e9
