"""The layouts that fit on a count of GPUs, fastest first."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from manyheads.planner.candidates import Saving, allowed_layouts, micro_batch_sizes, problems, savings
from manyheads.planner.memory import Memory, peak_memory, rank_memory
from manyheads.planner.speed import Speed, least_step_seconds, step_speed
from manyheads.planner.workload import Candidate, Hardware, Workload

_REFINED = 10  # layouts, of the fastest
_LEAST_GAIN = 1.02
_VIRTUAL_STAGES = [2, 3, 4]


class Estimate(NamedTuple):
    choice: Candidate
    memory: Memory
    speed: Speed


def fitting_layouts(work: Workload, hardware: Hardware, gpus: int) -> list[Estimate]:
    """Return each split and ZeRO stage with its fastest settings that fit. Only the best try each refinement."""
    return _ranked(work, hardware, allowed_layouts(work, hardware, gpus))


def fastest_within(work: Workload, hardware: Hardware, gpus: int, seconds: float) -> Estimate | None:
    """Return the fastest layout if its step takes no longer than this. Hopeless layouts are not searched."""
    layouts = allowed_layouts(work, hardware, gpus)
    estimates = _ranked(work, hardware, (choice for choice in layouts if _may_reach(work, hardware, choice, seconds)))
    return estimates[0] if estimates and _seconds(estimates[0]) <= seconds else None


def _may_reach(work: Workload, hardware: Hardware, choice: Candidate, seconds: float) -> bool:
    """Return whether some refinement of a layout might be this fast, given all the memory that it wants."""
    variants = [choice]
    for key, values in _refinements(work, choice).items():
        if key == "virtual_stages" and values:  # the most of them leave the smallest bubble
            variants = [variant._replace(virtual_stages=max(values)) for variant in variants]
        else:
            variants += [variant._replace(**{key: value}) for variant in variants for value in values]
    return any(_least_of_any_size(work, hardware, variant) <= seconds for variant in variants)


def _least_of_any_size(work: Workload, hardware: Hardware, choice: Candidate) -> float:
    """Return the lowest bound over the micro-batch sizes. As they shrink, it falls with the bubble and then rises."""
    least = math.inf
    for sized in _with_each_size(work, choice):
        bound = least_step_seconds(work, sized, hardware)
        if bound > least:
            break
        least = bound
    return least


def _ranked(work: Workload, hardware: Hardware, layouts: Iterable[Candidate]) -> list[Estimate]:
    estimates = []
    for choice in layouts:
        estimate = _fastest(work, hardware, [choice], savings(work), math.inf)
        if estimate:
            estimates.append(estimate)
    estimates.sort(key=_seconds)
    for place, estimate in enumerate(estimates):
        # ZeRO 3 is slow over many shards, so it may be among the best only once it has a shard group.
        if place < _REFINED or estimate.choice.zero == 3:
            estimates[place] = _refined(work, hardware, estimate)
    return sorted(estimates, key=_seconds)


def any_layout_fits(work: Workload, hardware: Hardware, gpus: int) -> bool:
    """Return whether some layout fits with its most frugal settings."""
    for choice in allowed_layouts(work, hardware, gpus):
        smallest = _with_each_size(work, choice)[-1]
        if any(_fitting(work, hardware, smallest, savings(work)[-1:])):
            return True
    return False


def _seconds(estimate: Estimate) -> float:
    return estimate.speed.step_seconds


def _fits(work: Workload, hardware: Hardware, choice: Candidate) -> bool:
    usable = hardware.usable_bytes
    return all(sum(rank_memory(work, choice, share)) <= usable for share in work.distinct_shares(choice))


def _with_each_size(work: Workload, choice: Candidate) -> list[Candidate]:
    return [choice._replace(micro_batch_tokens=size) for size in micro_batch_sizes(work, choice)]


def _fitting(work: Workload, hardware: Hardware, choice: Candidate, ways: list[Saving]) -> Iterator[Candidate]:
    """Yield the choice with each way to save memory that fits, but none that saves more than it must: that is slow."""
    enough: list[Saving] = []
    for way in ways:
        if any(way.includes(other) for other in enough):
            continue
        tried = choice._replace(offload=way.offload, activation_checkpointing=way.activation_checkpointing)
        if _fits(work, hardware, tried):
            enough.append(way)
            yield tried


def _fastest(
    work: Workload, hardware: Hardware, layouts: list[Candidate], ways: list[Saving], limit: float
) -> Estimate | None:
    """Return the best of these layouts, over all micro-batch sizes and these savings, if it beats `limit` seconds.

    A bound costs far less than an estimate. So the most promising go first, and the search ends when none can win.
    """
    sized = [each for choice in layouts for each in _with_each_size(work, choice)]
    bounds = {choice: least_step_seconds(work, choice, hardware) for choice in sized}
    best = None
    for choice in sorted(bounds, key=bounds.__getitem__):
        if bounds[choice] >= limit:
            break
        for tried in _fitting(work, hardware, choice, ways):
            speed = step_speed(work, tried, hardware)
            if speed.step_seconds < limit:
                best = Estimate(tried, peak_memory(work, tried), speed)
                limit = speed.step_seconds
    return best


def _refined(work: Workload, hardware: Hardware, best: Estimate) -> Estimate:
    """Change one key at a time. A change must gain something, so that a layout is no more intricate than it need be."""
    for key, values in _refinements(work, best.choice).items():
        changed = [best.choice._replace(**{key: value}) for value in values]
        valid = [choice for choice in changed if not any(problems(work, choice))]
        ways = [way for way in savings(work) if best.choice.offload or not way.offload]
        gain = 1 / _LEAST_GAIN if key == "sequence" else _LEAST_GAIN  # this one change makes the layout simpler
        best = _fastest(work, hardware, valid, ways, _seconds(best) / gain) or best

    is_free = not work.kept.keys() & {"activation_checkpointing", "activation_gib"}
    if best.choice.activation_checkpointing and is_free:
        room = (hardware.usable_bytes - sum(best.memory) + best.memory.activations) // 2**30
        budgeted = best.choice._replace(activation_checkpointing=False, activation_gib=max(room, 1))
        speed = step_speed(work, budgeted, hardware)
        if speed.step_seconds <= _seconds(best) / _LEAST_GAIN and _fits(work, hardware, budgeted):
            best = Estimate(budgeted, peak_memory(work, budgeted), speed)
    return best


def _refinements(work: Workload, choice: Candidate) -> dict[str, list[Any]]:
    """Return the other values to try for each key that refines a layout and is not kept, in the order to try."""
    powers = [2**power for power in range(choice.data.bit_length())]
    refinements: dict[str, list[Any]] = {
        "sequence": [False] if choice.sequence else [],
        "expert": powers if work.spec.experts else [],
        "virtual_stages": _VIRTUAL_STAGES if choice.pipeline > 1 else [],
        "shard_group": [size for size in powers if 1 < size < choice.data] if choice.zero == 3 else [],
    }
    return {key: values for key, values in refinements.items() if key not in work.kept}
