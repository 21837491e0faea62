"""The layouts and settings that the search may try: those that can work, and that keep the keys which the user set."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from manyheads.planner.workload import Candidate, Hardware, Workload
from manyheads.ranks.layout import Layout, cuts_problems, layout_problems, layouts_of, refinement_problems

_MICRO_BATCH_TOKENS = [2**power for power in range(15, 7, -1)]


class Saving(NamedTuple):
    """A way to spend time for memory."""

    offload: bool
    activation_checkpointing: bool

    def includes(self, other: "Saving") -> bool:
        """Return whether this does all that the other does."""
        return all(own or not others for own, others in zip(self, other, strict=True))


def _options(work: Workload, key: str, values: list[Any]) -> list[Any]:
    """Return the values to try for a key: the user's alone if it is kept, and otherwise these."""
    return [work.kept[key]] if key in work.kept else values


def kept_ranks(work: Workload) -> int:
    """Return the count of ranks that the kept keys take. Any layout has a multiple of it."""
    return math.prod(work.kept.get(key, 1) for key in Layout._fields)


def fixes_gpus(work: Workload) -> bool:
    """Return whether the kept keys allow only one count of GPUs."""
    return all(key in work.kept for key in Layout._fields)


def allowed_layouts(work: Workload, hardware: Hardware, gpus: int) -> Iterator[Candidate]:
    """Yield each split and ZeRO stage that can work, with the refinements that save most memory."""
    for choice in _layouts_with_kept_keys(work, gpus):
        spans_nodes = hardware.gpus_per_node % choice.tensor != 0
        if spans_nodes and "tensor" not in work.kept:
            continue
        has_nothing_to_shard = choice.zero > 1 and choice.data == 1
        if has_nothing_to_shard and "zero" not in work.kept:
            continue
        if not any(problems(work, choice)):
            yield choice


def problems(work: Workload, choice: Candidate) -> Iterator[str]:
    """Yield each reason why training would refuse this choice."""
    config = choice.applied_to(work.config)
    yield from layout_problems(config, work.manifest, choice.layout, choice.zero)
    yield from refinement_problems(config, choice.layout)
    yield from cuts_problems(config)


def obstacle(work: Workload, hardware: Hardware, gpus: int) -> str:
    """Say why `allowed_layouts` yields nothing, by the layout that comes nearest to working."""
    choices = list(_layouts_with_kept_keys(work, gpus))
    if not choices:
        sizes = " x ".join(f"{key} {work.kept.get(key, 'N')}" for key in Layout._fields)
        return f"{sizes} cannot be {gpus:,}"
    reasons = [list(problems(work, choice)) for choice in choices]
    if not all(reasons):
        return f"a tensor group would have to span nodes of {hardware.gpus_per_node} GPUs, or ZeRO to have one rank"
    fewest = min(reasons, key=len)
    return "; ".join(fewest)


def micro_batch_sizes(work: Workload, choice: Candidate) -> list[int]:
    """Return the sizes to try, from the largest to the smallest."""
    longest = work.manifest.longest if work.manifest else work.config.data.max_length
    share = math.ceil(work.config.train.batch_tokens / choice.data) + longest  # in one pass, however sentences fall
    sizes = [size for size in dict.fromkeys(min(size, share) for size in _MICRO_BATCH_TOKENS) if size >= longest]
    return _options(work, "micro_batch_tokens", sizes or [longest])


def savings(work: Workload) -> list[Saving]:
    """Return the ways to try. The first saves least memory, and the last most."""
    both = [False, True]
    has_budget = work.kept.get("activation_gib")  # which a config cannot have beside activation_checkpointing
    recomputing = [False] if has_budget else _options(work, "activation_checkpointing", both)
    return [Saving(offload, recomputes) for offload in _options(work, "offload", both) for recomputes in recomputing]


def _layouts_with_kept_keys(work: Workload, gpus: int) -> Iterator[Candidate]:
    """Yield each split and ZeRO stage that has the kept values, whether it can work or not."""
    kept = work.kept
    for layout in layouts_of(gpus):
        if any(kept.get(key, size) != size for key, size in layout._asdict().items()):
            continue
        shards = kept.get("shard_group") or layout.data
        expert = math.gcd(shards, work.spec.experts // layout.tensor or 1)
        stages = len(kept["cuts"]) + 1 if kept.get("cuts") else layout.pipeline
        virtual_stages = max(stages // layout.pipeline, 1) if layout.pipeline > 1 else 1
        for zero in _options(work, "zero", [1] if layout.pipeline > 1 else [1, 2, 3]):
            choice = Candidate(*layout, zero, expert=expert, sequence=layout.tensor > 1, virtual_stages=virtual_stages)
            yield choice._replace(**kept)
