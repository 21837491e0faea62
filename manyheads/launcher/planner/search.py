"""The layouts that fit, best first."""

import logging
import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from manyheads.backends.gpus import Gpu
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.launcher.layout import Layout, layout_problems, layouts_of, refinement_problems
from manyheads.launcher.planner.memory import Memory, peak_memory, rank_memory, recomputed
from manyheads.launcher.planner.speed import Speed, step_speed
from manyheads.launcher.planner.workload import Choice, Hardware, Workload

log = logging.getLogger(__name__)

MOST_GPUS = 8192
_MOST_STARVED = 0.25
_REFINED, _LEAST_GAIN = 10, 1.02
_MICRO_BATCH_TOKENS = [2**power for power in range(15, 7, -1)]


class Estimate(NamedTuple):
    choice: Choice
    memory: Memory
    speed: Speed


def fitting_layouts(work: Workload, hardware: Hardware, gpus: int) -> list[Estimate]:
    """For each layout and ZeRO stage, its fastest settings that fit. Only the best are tried with each refinement."""
    plain = (_fastest(work, hardware, _settings(work, choice)) for choice in _layouts(work, hardware, gpus))
    estimates = sorted(filter(None, plain), key=_seconds)
    refined = [_refined(work, hardware, estimate) for estimate in estimates[:_REFINED]]
    return sorted([*refined, *estimates[_REFINED:]], key=_seconds)


def fewest_gpus(work: Workload, hardware: Hardware) -> int | None:
    """Within a node any count, and beyond it whole nodes."""
    weights = work.number_bytes * work.model.parameter_count()
    node = hardware.gpus_per_node
    for gpus in (*range(1, node), *range(node, MOST_GPUS + 1, node)):
        if gpus * hardware.usable_bytes > weights and any(
            _fits(work, hardware, _settings(work, choice)[-1]) for choice in _layouts(work, hardware, gpus)
        ):
            return gpus
    return None


def _seconds(estimate: Estimate) -> float:
    return estimate.speed.step_seconds


def _fits(work: Workload, hardware: Hardware, choice: Choice) -> bool:
    return all(sum(rank_memory(work, choice, share)) <= hardware.usable_bytes for share in work.shares(choice))


def _fastest(work: Workload, hardware: Hardware, choices: Iterable[Choice]) -> Estimate | None:
    speeds = [(step_speed(work, choice, hardware), choice) for choice in choices if _fits(work, hardware, choice)]
    if not speeds:
        return None
    speed, choice = min(speeds, key=lambda pair: pair[0].step_seconds)
    return Estimate(choice, peak_memory(work, choice), speed)


def _layouts(work: Workload, hardware: Hardware, gpus: int) -> Iterator[Choice]:
    """Each with the refinements that save most memory."""
    for layout, zero in product(layouts_of(gpus), (1, 2, 3)):
        is_pointless = zero > 1 and layout.data == 1
        if not (
            hardware.gpus_per_node % layout.tensor
            or is_pointless
            or any(layout_problems(work.config, work.manifest, layout, zero))
        ):
            expert = math.gcd(layout.data, work.config.model.experts // layout.tensor or 1)
            yield Choice(*layout, zero, expert=expert, sequence=layout.tensor > 1)


def _settings(work: Workload, choice: Choice) -> list[Choice]:
    """The most frugal comes last."""
    longest = work.manifest.longest if work.manifest else work.config.data.max_length
    share = -(-work.config.train.batch_tokens // choice.data) + longest  # in one pass, however sentences fall
    sizes = [size for size in dict.fromkeys(min(size, share) for size in _MICRO_BATCH_TOKENS) if size >= longest]
    return [
        choice._replace(offload=offload, activation_checkpointing=recomputes, micro_batch_tokens=size)
        for offload, recomputes, size in product((False, True), (False, True), sizes or [longest])
    ]


def _refined(work: Workload, hardware: Hardware, best: Estimate) -> Estimate:
    """One key at a time. A change must gain something, so that a layout is no more intricate than it need be."""

    def better(choices: Iterable[Choice], gain: float) -> Estimate:
        found = _fastest(work, hardware, choices)
        return found if found and _seconds(found) <= _seconds(best) / gain else best

    layout, powers = Layout(*best.choice[:3]), [2**power for power in range(best.choice.data.bit_length())]
    changes = {
        "sequence": [False] if best.choice.sequence else [],
        "expert": powers if work.config.model.experts else [],
        "virtual_stages": [2, 3, 4] if layout.pipeline > 1 else [],
        "shard_group": [size for size in powers if 1 < size < layout.data and best.choice.zero == 3],
    }
    for key, values in changes.items():
        changed = [best.choice._replace(**{key: value}) for value in values]  # type: ignore[arg-type]
        valid = [each for each in changed if not any(refinement_problems(each.applied_to(work.config), layout))]
        tried = [each for choice in valid for each in _settings(work, choice) if each.offload <= best.choice.offload]
        best = better(tried, 1 / _LEAST_GAIN if key == "sequence" else _LEAST_GAIN)
    if best.choice.activation_checkpointing:
        room = (hardware.usable_bytes - sum(best.memory) + best.memory.activations) // 2**30
        best = better([best.choice._replace(activation_checkpointing=False, activation_gib=max(room, 1))], _LEAST_GAIN)
    return best


def with_recomputation(config: Config, data: int, gpu: Gpu | None) -> Config:
    """With the layers that `parallel.activation_gib` calls for."""
    work, choice = Workload.of(config, gpu), Choice.of(config, data)
    layers = tuple(sorted(layer for share in work.shares(choice) for layer in recomputed(work, choice, share)))
    needed = max(rank_memory(work, choice, share).activations for share in work.shares(choice)) / 2**30
    if needed > (choice.activation_gib or needed):
        log.warning(
            "Even with every layer recomputed, activations take an estimated %.3g GiB, over parallel.activation_gib=%g."
            " Lower train.micro_batch_tokens",
            *(needed, choice.activation_gib),
        )
    return config.model_copy(update={"parallel": config.parallel.model_copy(update={"recomputed": layers})})


def settle_auto(config: Config, hardware: Hardware, gpus: int) -> Config:
    """The config with the planner's first choice in place of `parallel: auto`."""
    work = Workload.of(config, hardware.gpu)
    for estimate in fitting_layouts(work, hardware, gpus):
        log.info("parallel=auto chose %s", " ".join(estimate.choice.overrides(config)))
        return estimate.choice.applied_to(config)
    raise UserError(f"parallel=auto: {nothing_fits(gpus, fewest_gpus(work, hardware))}")


def check_fits(config: Config, hardware: Hardware, data: int) -> None:
    work, choice = Workload.of(config, hardware.gpu), Choice.of(config, data)
    if (needed := sum(peak_memory(work, choice))) > hardware.usable_bytes:
        gpus = choice.tensor * choice.pipeline * data
        better = fitting_layouts(work, hardware, gpus)
        advice = (
            "Try " + " ".join(better[0].choice.overrides(config))
            if better
            else nothing_fits(gpus, fewest_gpus(work, hardware))
        )
        raise UserError(
            f"this layout needs an estimated {needed / 2**30:.0f} GiB on a GPU, "
            f"and {hardware.usable_bytes / 2**30:.0f} are usable. {advice}. To submit it all the same, add --force"
        )
    if warning := waste(work, choice, step_speed(work, choice, hardware)):
        log.warning("%s", warning)


def waste(work: Workload, choice: Choice, speed: Speed) -> str | None:
    """A warning, if a pass is too small to keep its GPU busy."""
    if speed.starved < _MOST_STARVED:
        return None
    is_whole_share = work.passes(choice) == 1
    advice = (
        "Use fewer GPUs, or raise train.batch_tokens" if is_whole_share else "Raise train.micro_batch_tokens if it fits"
    )
    return (
        f"This wastes the GPUs: with {work.pass_tokens(choice):,.0f} tokens a pass, each waits an estimated "
        f"{speed.starved:.0%} of the pass for the host to launch its kernels. {advice}."
    )


def nothing_fits(gpus: int, fewest: int | None) -> str:
    return f"No layout fits on {gpus} GPUs; " + (
        f"the fewest that do are {fewest}" if fewest else f"nor on {MOST_GPUS}"
    )
