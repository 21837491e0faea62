"""The layouts that fit on a count of GPUs, fastest first."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from manyheads.planner.allowed import Saving, allowed_layouts, micro_batch_sizes, problems, savings
from manyheads.planner.candidate import Candidate
from manyheads.planner.hardware import Hardware
from manyheads.planner.memory import Memory, offloaded_bytes, passes_in_flight, peak_memory, rank_memory
from manyheads.planner.speed import Speed, least_step_seconds, step_speed
from manyheads.planner.workload import Workload

_REFINED = 10  # layouts, of the fastest
_LEAST_GAIN = 1.02  # in speed, for a refinement to be kept
_VIRTUAL_STAGES = [2, 3, 4]
# For one GPU's offloaded activations. Its node is taken to have twice that to spare, since torch rounds each block of
# pinned memory up to a power of two.
_HOST_BYTES = 64 << 30


class Estimate(NamedTuple):
    """A candidate that fits, with its estimated memory and speed."""

    candidate: Candidate
    memory: Memory
    speed: Speed


def fitting_layouts(workload: Workload, hardware: Hardware, gpus: int) -> list[Estimate]:
    """Return each split and ZeRO stage that fits on this many GPUs, with its best settings, fastest first.

    Only the best try each refinement.
    """
    return _ranked(workload, hardware, allowed_layouts(workload, hardware, gpus))


def fastest_within(workload: Workload, hardware: Hardware, gpus: int, seconds: float) -> Estimate | None:
    """Return the fastest layout if its step takes no longer than this. Hopeless layouts are not searched."""
    layouts = allowed_layouts(workload, hardware, gpus)
    estimates = _ranked(
        workload, hardware, (candidate for candidate in layouts if _may_reach(workload, hardware, candidate, seconds))
    )
    return estimates[0] if estimates and _seconds(estimates[0]) <= seconds else None


def _may_reach(workload: Workload, hardware: Hardware, candidate: Candidate, seconds: float) -> bool:
    """Return whether some refinement of a layout might be this fast, given all the memory that it wants."""
    variants = [candidate]
    for key, values in _refinements(workload, candidate).items():
        if key == "virtual_stages" and values:  # the most of them leave the smallest bubble
            variants = [variant._replace(virtual_stages=max(values)) for variant in variants]
        else:
            variants += [variant._replace(**{key: value}) for variant in variants for value in values]
    possible = (variant for variant in variants if variant.expert <= variant.shards)
    return any(_least_of_any_size(workload, hardware, variant) <= seconds for variant in possible)


def _least_of_any_size(workload: Workload, hardware: Hardware, candidate: Candidate) -> float:
    """Return the lowest bound on a step's seconds, over the micro-batch sizes.

    As they shrink, it falls with the bubble and then rises.
    """
    least = math.inf
    for sized in _with_each_size(workload, candidate):
        bound = least_step_seconds(workload, sized, hardware)
        if bound > least:
            break
        least = bound
    return least


def _ranked(workload: Workload, hardware: Hardware, layouts: Iterable[Candidate]) -> list[Estimate]:
    """Return the best settings that fit for each of these layouts, fastest first. One that cannot fit is left out."""
    estimates = []
    roomy = set()  # the pipelines that need no saving under ZeRO 1, and that ZeRO 2 would only slow
    for candidate in layouts:
        estimate = (
            None
            if candidate.layout in roomy
            else _fastest(workload, hardware, [candidate], savings(workload), math.inf)
        )
        if estimate:
            estimates.append(estimate)
            if candidate.pipeline > 1 and not any(getattr(estimate.candidate, key) for key in Saving._fields):
                roomy.add(candidate.layout)
    estimates.sort(key=_seconds)
    for place, estimate in enumerate(estimates):
        # ZeRO 3 is slow over many shards, so it may be among the best only once it has a shard group.
        if place < _REFINED or estimate.candidate.zero == 3:
            estimates[place] = _refined(workload, hardware, estimate)
    return sorted(estimates, key=_seconds)


def any_layout_fits(workload: Workload, hardware: Hardware, gpus: int) -> bool:
    """Return whether some layout fits with its most frugal settings."""
    for candidate in allowed_layouts(workload, hardware, gpus):
        smallest = _with_each_size(workload, candidate)[-1]
        if any(_fitting(workload, hardware, smallest, savings(workload)[-1:])):
            return True
    return False


def _seconds(estimate: Estimate) -> float:
    return estimate.speed.step_seconds


def _fits(workload: Workload, hardware: Hardware, candidate: Candidate) -> bool:
    """Return whether every rank's estimated peak is within a GPU's usable memory."""
    usable = hardware.usable_bytes
    shares = workload.distinct_shares(candidate)
    if candidate.activation_offload and "activation_offload" not in workload.kept:
        on_host = (
            offloaded_bytes(workload, candidate, each) * passes_in_flight(workload, candidate, each) for each in shares
        )
        if max(on_host) > _HOST_BYTES:
            return False
    return all(sum(rank_memory(workload, candidate, share)) <= usable for share in shares)


def _with_each_size(workload: Workload, candidate: Candidate) -> list[Candidate]:
    """Return the candidate with each micro-batch size to try, from the largest to the smallest."""
    return [candidate._replace(micro_batch_tokens=size) for size in micro_batch_sizes(workload, candidate)]


def _fitting(workload: Workload, hardware: Hardware, candidate: Candidate, ways: list[Saving]) -> Iterator[Candidate]:
    """Yield the candidate with each way to save memory that fits, but none that needlessly saves more: it is slow."""
    enough: list[Saving] = []
    for way in ways:
        if any(way.includes(other) for other in enough):
            continue
        tried = candidate._replace(**way._asdict())
        if _fits(workload, hardware, tried):
            enough.append(way)
            yield tried


def _fastest(
    workload: Workload, hardware: Hardware, layouts: list[Candidate], ways: list[Saving], limit: float
) -> Estimate | None:
    """Return the best of these layouts, over all micro-batch sizes and these savings, if it beats `limit` seconds.

    A bound costs far less than an estimate. So the most promising go first, and the search ends when none can win.
    """
    sized = [variant for candidate in layouts for variant in _with_each_size(workload, candidate)]
    bounds = {candidate: least_step_seconds(workload, candidate, hardware) for candidate in sized}
    best = None
    for candidate in sorted(bounds, key=bounds.__getitem__):
        if bounds[candidate] >= limit:
            break
        for tried in _fitting(workload, hardware, candidate, ways):
            speed = step_speed(workload, tried, hardware)
            if speed.step_seconds < limit:
                best = Estimate(tried, peak_memory(workload, tried), speed)
                limit = speed.step_seconds
    return best


def _refined(workload: Workload, hardware: Hardware, best: Estimate) -> Estimate:
    """Return the estimate after trying each refinement in turn, and keeping those that make it faster.

    One key changes at a time. A change must gain something, so that a layout is no more intricate than it need be.
    """
    for key, values in _refinements(workload, best.candidate).items():
        changed = [best.candidate._replace(**{key: value}) for value in values]
        valid = [candidate for candidate in changed if not any(problems(workload, candidate))]
        ways = [way for way in savings(workload) if best.candidate.offload or not way.offload]
        gain = 1 / _LEAST_GAIN if key == "sequence" else _LEAST_GAIN  # this one change makes the layout simpler
        best = _fastest(workload, hardware, valid, ways, _seconds(best) / gain) or best
    return _with_activation_budget(workload, hardware, best)


def _with_activation_budget(workload: Workload, hardware: Hardware, best: Estimate) -> Estimate:
    """Return the estimate with `activation_gib` in place of recomputing every layer, if that fits and is faster.

    In place of offloading every layer it need not be faster, since it spares the host's memory.
    """
    is_free = not workload.kept.keys() & {"activation_checkpointing", "activation_gib"}
    recomputes = best.candidate.activation_checkpointing
    if (recomputes or best.candidate.activation_offload) and is_free:
        room = (hardware.usable_bytes - sum(best.memory) + best.memory.activations) // 2**30
        budgeted = best.candidate._replace(activation_checkpointing=False, activation_gib=max(room, 1))
        speed = step_speed(workload, budgeted, hardware)
        if speed.step_seconds <= _seconds(best) / (_LEAST_GAIN if recomputes else 1) and _fits(
            workload, hardware, budgeted
        ):
            best = Estimate(budgeted, peak_memory(workload, budgeted), speed)
    return best


def _refinements(workload: Workload, candidate: Candidate) -> dict[str, list[Any]]:
    """Return the other values to try for each key that refines a layout and is not kept, in the order to try."""
    powers = [2**power for power in range(candidate.gradient_ranks.bit_length())]
    refinements: dict[str, list[Any]] = {
        "sequence": [False] if candidate.sequence else [],
        "expert": powers if workload.spec.experts else [],
        "virtual_stages": _VIRTUAL_STAGES if candidate.pipeline > 1 else [],
        "zero_bubble": [True] if candidate.pipeline > 1 else [],
        "shard_group": [size for size in powers if 1 < size < candidate.gradient_ranks] if candidate.zero == 3 else [],
    }
    return {key: values for key, values in refinements.items() if key not in workload.kept}
