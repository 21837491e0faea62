"""The best layout for a run on the nodes that a fault has left it."""

import json
from collections.abc import Iterator
from itertools import islice

from manyheads.checkpoint.run_folder import WITHOUT_WATCHERS, RunFolder
from manyheads.config.schema import Config
from manyheads.data.manifest import Manifest
from manyheads.planner.hardware import Hardware
from manyheads.planner.ranking import Estimate, fitting_layouts
from manyheads.planner.workload import Workload
from manyheads.ranks.layout import as_overrides, workable_layouts

_COUNTS_PLANNED = 3  # of nodes. A search takes seconds, and all the GPUs wait for it


def best_layout(run: RunFolder, nodes: int, ranks_per_node: int, hardware: str) -> tuple[int, list[str]] | None:
    """Return how many of these nodes to train on and the layout's overrides, or None if no layout fits.

    `hardware` has the arguments of `Hardware.of` as JSON. If it is empty, nothing is known of what fits in memory, so
    the layout is the one most like the run's own.
    """
    config = run.read_config(WITHOUT_WATCHERS)
    if hardware:
        return _planned(config, nodes, Hardware.of(*json.loads(hardware)))
    manifest = Manifest.of(config.data_dir)
    model_ranks = config.parallel.ranks_an_example
    found = [
        (count, layout)
        for count in range(nodes, 0, -1)
        for layout in workable_layouts(config, manifest, count * ranks_per_node)[:1]
    ]
    # A split at least as wide as the run's own is likely to fit, and is worth a few idle nodes.
    safe = [(count, layout) for count, layout in found if layout.ranks // layout.data >= model_ranks]
    return next(((count, as_overrides(config, layout)) for count, layout in safe or found), None)


def _planned(config: Config, nodes: int, hardware: Hardware) -> tuple[int, list[str]] | None:
    """Return the planner's fastest layout, among those of the likeliest few counts of nodes."""
    workload = Workload.of(config, hardware.gpu, keeps_settings=False)

    def estimates() -> Iterator[Estimate]:
        for count in _likeliest_first(config, nodes, hardware.gpus_per_node):
            yield from fitting_layouts(workload, hardware, count * hardware.gpus_per_node)[:1]

    best = min(islice(estimates(), _COUNTS_PLANNED), key=lambda estimate: estimate.speed.step_seconds, default=None)
    if not best:
        return None
    return best.candidate.gpus // hardware.gpus_per_node, best.candidate.overrides(config)


def _likeliest_first(config: Config, nodes: int, gpus_per_node: int) -> list[int]:
    """Return the counts of nodes to try: all, the most that hold whole replicas, a power of two, and a few more."""
    replica = max(config.parallel.ranks_an_example // gpus_per_node, 1)
    counts = [nodes, nodes // replica * replica, 1 << nodes.bit_length() - 1, *range(nodes - 1, nodes - 8, -1)]
    return [count for count in dict.fromkeys(counts) if count > 0]
