"""The layouts and settings that the search may try: those that can work, and that keep the keys which the user set."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from manyheads.planner.candidate import Candidate
from manyheads.planner.hardware import Hardware
from manyheads.planner.workload import Workload
from manyheads.ranks.layout import Layout, cuts_problems, layout_problems, layouts_of, refinement_problems

_SPLITS = ("tensor", "pipeline", "data")  # if a config sets all of these, it has no context split unless it says so
_MICRO_BATCH_TOKENS = [2**power for power in range(15, 7, -1)]


class Saving(NamedTuple):
    """A way to spend time for memory: any of offloading the optimizer, and recomputing and offloading activations."""

    offload: bool
    activation_checkpointing: bool
    activation_offload: bool = False

    def includes(self, other: "Saving") -> bool:
        """Return whether this does all that the other does."""
        return all(does or not other_does for does, other_does in zip(self, other, strict=True))


def _options(workload: Workload, key: str, values: list[Any]) -> list[Any]:
    """Return the values to try for a key: the user's alone if it is kept, and otherwise these."""
    return [workload.kept[key]] if key in workload.kept else values


def kept_ranks(workload: Workload) -> int:
    """Return the count of ranks that the kept keys take. Any layout has a multiple of it."""
    return math.prod(workload.kept.get(key, 1) for key in Layout._fields)


def fixes_gpus(workload: Workload) -> bool:
    """Return whether the kept keys allow only one count of GPUs."""
    return all(key in workload.kept for key in _SPLITS)


def allowed_layouts(workload: Workload, hardware: Hardware, gpus: int) -> Iterator[Candidate]:
    """Yield each split of the GPUs and ZeRO stage that can work, with the refinements that save most memory."""
    for candidate in _layouts_with_kept_keys(workload, gpus):
        spans_nodes = hardware.gpus_per_node % candidate.tensor != 0
        if spans_nodes and "tensor" not in workload.kept:
            continue
        has_nothing_to_shard = candidate.zero > 1 and candidate.gradient_ranks == 1
        if has_nothing_to_shard and "zero" not in workload.kept:
            continue
        if not any(problems(workload, candidate)):
            yield candidate


def problems(workload: Workload, candidate: Candidate) -> Iterator[str]:
    """Yield each reason why training would refuse this candidate."""
    config = candidate.applied_to(workload.config)
    yield from layout_problems(config, workload.manifest, candidate.layout, candidate.zero)
    yield from refinement_problems(config, candidate.layout)
    examples = workload.step_tokens // max(workload.stored_lengths)
    if workload.has_long_examples and not workload.manifest and candidate.data > max(examples, 1):
        yield f"a step has {examples:,.0f} examples, too few to feed {candidate.data} data ranks"
    yield from cuts_problems(config.parallel, config.model.depth)


def obstacle(workload: Workload, hardware: Hardware, gpus: int) -> str:
    """Return the reason why `allowed_layouts` yields nothing, by the layout that comes nearest to working."""
    candidates = list(_layouts_with_kept_keys(workload, gpus))
    if not candidates:
        keys = [key for key in Layout._fields if key in _SPLITS or key in workload.kept]
        sizes = " x ".join(f"{key} {workload.kept.get(key, 'N')}" for key in keys)
        return f"{sizes} cannot be {gpus:,}"
    reasons = [list(problems(workload, candidate)) for candidate in candidates]
    if not all(reasons):
        return f"a tensor group would have to span nodes of {hardware.gpus_per_node} GPUs, or ZeRO to have one rank"
    fewest = min(reasons, key=len)
    return "; ".join(fewest)


def micro_batch_sizes(workload: Workload, candidate: Candidate) -> list[int]:
    """Return the values of `train.micro_batch_tokens` to try, from the largest to the smallest."""
    longest = workload.longest
    # This size holds a data rank's whole share in one pass, however sentences fall.
    share = math.ceil(workload.config.train.batch_tokens / candidate.data) + longest
    capped = dict.fromkeys(min(size * candidate.context, share) for size in _MICRO_BATCH_TOKENS)
    sizes = [size for size in capped if size >= longest]
    return _options(workload, "micro_batch_tokens", sizes or [longest])


def savings(workload: Workload) -> list[Saving]:
    """Return the ways of saving memory to try. The first saves least memory, and the last most."""
    both = [False, True]
    has_budget = workload.kept.get("activation_gib")  # which a config cannot have beside activation_checkpointing
    recomputing = [False] if has_budget else _options(workload, "activation_checkpointing", both)
    # Copies to the host are hidden only by the attention of long examples.
    offloading = _options(workload, "activation_offload", both if workload.has_long_examples else [False])
    return [
        Saving(offload, recomputes, offloads_activations)
        for offload in _options(workload, "offload", both)
        for offloads_activations in offloading
        for recomputes in recomputing
    ]


def _layouts_with_kept_keys(workload: Workload, gpus: int) -> Iterator[Candidate]:
    """Yield each split and ZeRO stage that has the kept values, whether it can work or not."""
    kept = workload.kept
    may_divide = workload.has_long_examples and not fixes_gpus(workload)
    heads = workload.spec.heads
    contexts = _options(workload, "context", [n for n in range(1, heads + 1) if heads % n == 0] if may_divide else [1])
    for layout in (layout for context in contexts for layout in layouts_of(gpus, context)):
        if any(kept.get(key, size) != size for key, size in layout._asdict().items()):
            continue
        shards = kept.get("shard_group") or layout.gradient_ranks
        expert = math.gcd(shards, workload.spec.experts // layout.tensor or 1)
        stages = len(kept["cuts"]) + 1 if kept.get("cuts") else layout.pipeline
        virtual_stages = max(stages // layout.pipeline, 1) if layout.pipeline > 1 else 1
        for zero in _options(workload, "zero", [1, 2] if layout.pipeline > 1 else [1, 2, 3]):
            candidate = Candidate(
                **layout._asdict(), zero=zero, expert=expert, sequence=layout.tensor > 1, virtual_stages=virtual_stages
            )
            yield candidate._replace(**kept)
