"""Other counts of GPUs: the fewest that hold the model, and the fewest that are nearly as fast."""

import math
from collections.abc import Iterator
from dataclasses import replace

from manyheads.planner.allowed import fixes_gpus, kept_ranks
from manyheads.planner.hardware import Hardware
from manyheads.planner.ranking import Estimate, any_layout_fits, fastest_within
from manyheads.planner.speed import least_gpu_seconds
from manyheads.planner.workload import Workload

MOST_GPUS = 8192
_NEARLY_AS_FAST = 1.1  # times the step's time, for each halving of the GPUs
# Even where GPUs are well used, a tenth fewer are only a tenth slower. So it takes a larger saving to show a waste.
_MOST_STILL_USED = 0.75


def fewest_gpus(workload: Workload, hardware: Hardware) -> int | None:
    """Return the fewest GPUs on which a layout fits: within a node any count, and beyond it whole nodes."""
    weights = workload.number_bytes * workload.model.parameter_count()
    node = hardware.gpus_per_node
    for gpus in (*range(1, node), *range(node, MOST_GPUS + 1, node)):
        if gpus * hardware.usable_bytes > weights and any_layout_fits(workload, hardware, gpus):
            return gpus
    return None


def nearly_as_fast(workload: Workload, hardware: Hardware, gpus: int, step_seconds: float) -> Estimate | None:
    """Return the best layout on the fewest GPUs that nearly match this step, if they are far fewer than `gpus`.

    It keeps the user's keys, unless they fix the count of GPUs: a layout that is spelt out in full can be a waste too.
    """
    if fixes_gpus(workload):
        workload = replace(workload, kept={})
    gpu_seconds = least_gpu_seconds(workload, hardware)
    for count in _round_counts(workload, hardware, _MOST_STILL_USED * gpus):
        slowest = step_seconds * _NEARLY_AS_FAST ** max(math.log2(gpus / count), 1)
        if count * slowest < gpu_seconds:
            continue
        estimate = fastest_within(workload, hardware, count, slowest)
        if estimate:
            return estimate
    return None


def _round_counts(workload: Workload, hardware: Hardware, most: float) -> Iterator[int]:
    """Yield the counts of GPUs to try, up to `most`.

    They are each count within a node, then 1 to 8 nodes, then four counts in each doubling: 10, 12, 14, 16, 20. Each
    count costs a whole search, and those in between have few factors to split by.
    """
    yield from range(1, min(hardware.gpus_per_node, math.floor(most) + 1))
    unit = math.lcm(hardware.gpus_per_node, kept_ranks(workload))
    units = 1
    while units * unit <= most:
        yield units * unit
        units += 2 ** max(units.bit_length() - 3, 0)
