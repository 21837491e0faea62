"""The layouts that fit, best first."""

import logging
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.launcher.layout import layout_problems, layouts_of
from manyheads.launcher.planner.memory import Memory, peak_memory
from manyheads.launcher.planner.speed import Speed, step_speed
from manyheads.launcher.planner.workload import Choice, Hardware, Workload

log = logging.getLogger(__name__)

MOST_GPUS = 8192
_MOST_STARVED = 0.25
_MICRO_BATCH_TOKENS = [2**power for power in range(15, 7, -1)]


class Estimate(NamedTuple):
    choice: Choice
    memory: Memory
    speed: Speed


def fitting_layouts(work: Workload, hardware: Hardware, gpus: int) -> list[Estimate]:
    """For each layout and ZeRO stage, its fastest settings that fit."""
    estimates = []
    for choices in _choices(work, hardware, gpus):
        for speed, choice in sorted(((step_speed(work, c, hardware), c) for c in choices), key=lambda pair: pair[0][0]):
            if sum(memory := peak_memory(work, choice)) <= hardware.usable_bytes:
                estimates.append(Estimate(choice, memory, speed))
                break
    return sorted(estimates, key=lambda estimate: estimate.speed.step_seconds)


def fewest_gpus(work: Workload, hardware: Hardware) -> int | None:
    """Within a node any count, and beyond it whole nodes."""
    weights = work.number_bytes * work.model.parameter_count()
    node = hardware.gpus_per_node
    for gpus in (*range(1, node), *range(node, MOST_GPUS + 1, node)):
        if gpus * hardware.usable_bytes > weights and any(
            sum(peak_memory(work, choices[-1])) <= hardware.usable_bytes for choices in _choices(work, hardware, gpus)
        ):
            return gpus
    return None


def _choices(work: Workload, hardware: Hardware, gpus: int) -> Iterator[list[Choice]]:
    """The settings to try for each layout and ZeRO stage, the most frugal last."""
    config = work.config
    longest = work.manifest.longest if work.manifest else config.data.max_length
    for layout, zero in product(layouts_of(gpus), (1, 2, 3)):
        is_pointless = zero > 1 and layout.data == 1
        if (
            hardware.gpus_per_node % layout.tensor
            or is_pointless
            or any(layout_problems(config, work.manifest, layout, zero))
        ):
            continue
        share = -(-config.train.batch_tokens // layout.data) + longest  # in one pass, however sentences fall
        sizes = [size for size in dict.fromkeys(min(size, share) for size in _MICRO_BATCH_TOKENS) if size >= longest]
        yield [Choice(*layout, zero, *rest) for rest in product((False, True), (False, True), sizes)]


def settle_auto(config: Config, hardware: Hardware, gpus: int) -> Config:
    """The config with the planner's first choice in place of `parallel: auto`."""
    work = Workload.of(config, hardware.gpu)
    for estimate in fitting_layouts(work, hardware, gpus):
        log.info("parallel=auto chose %s", " ".join(estimate.choice.overrides()))
        return estimate.choice.applied_to(config)
    raise UserError(f"parallel=auto: {nothing_fits(gpus, fewest_gpus(work, hardware))}")


def check_fits(config: Config, hardware: Hardware, data: int) -> None:
    work, choice = Workload.of(config, hardware.gpu), Choice.of(config, data)
    if (needed := sum(peak_memory(work, choice))) > hardware.usable_bytes:
        gpus = choice.tensor * choice.pipeline * data
        better = fitting_layouts(work, hardware, gpus)
        advice = (
            "Try " + " ".join(better[0].choice.overrides())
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
