"""The planner's searches for a run that is about to start: its layout, its recomputed layers, and whether it fits."""

import logging

from manyheads.backends.gpus import Gpu
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.planner.advice import conflict, nothing_fits, waste
from manyheads.planner.candidate import Candidate
from manyheads.planner.counts import fewest_gpus, nearly_as_fast
from manyheads.planner.hardware import Hardware
from manyheads.planner.memory import peak_memory, rank_memory, relieved
from manyheads.planner.ranking import fitting_layouts
from manyheads.planner.speed import step_speed
from manyheads.planner.workload import Workload

log = logging.getLogger(__name__)


def layers_within_budget(config: Config, data: int, gpu: Gpu | None) -> tuple[int, ...]:
    """Return the numbers of the layers to recompute or offload, to keep within `parallel.activation_gib`."""
    workload = Workload.of(config, gpu)
    candidate = Candidate.of(config, data)
    layers = tuple(
        sorted(layer for share in workload.shares(candidate) for layer in relieved(workload, candidate, share))
    )
    needed = max(rank_memory(workload, candidate, share).activations for share in workload.shares(candidate)) / 2**30
    if candidate.activation_gib and needed > candidate.activation_gib:
        log.warning(
            "Even with every layer %s, activations take an estimated %.3g GiB, over parallel.activation_gib=%g."
            " Lower train.micro_batch_tokens",
            "offloaded" if candidate.activation_offload else "recomputed",
            needed,
            candidate.activation_gib,
        )
    return layers


def settle_auto(config: Config, hardware: Hardware, gpus: int) -> Config:
    """Return the config with the planner's first choice in place of `parallel: auto`. Warn if it wastes the GPUs."""
    workload = Workload.of(config, hardware.gpu)
    layouts = fitting_layouts(workload, hardware, gpus)
    if not layouts:
        reason = conflict(workload, hardware, gpus) or nothing_fits(
            workload, hardware, gpus, fewest_gpus(workload, hardware)
        )
        raise UserError(f"parallel=auto: {reason}")
    candidate = layouts[0].candidate
    keeping = f", keeping {' '.join(workload.kept_settings)}" if workload.kept else ""
    log.info("parallel=auto chose %s%s", " ".join(candidate.overrides(config)), keeping)
    _warn_of_waste(workload, candidate, hardware)
    return candidate.applied_to(config)


def check_fits(config: Config, hardware: Hardware, data: int) -> None:
    """Refuse a layout that is estimated not to fit, with one that does. Warn of one that wastes the GPUs."""
    workload = Workload.of(config, hardware.gpu)
    candidate = Candidate.of(config, data)
    needed = sum(peak_memory(workload, candidate))
    if needed <= hardware.usable_bytes:
        _warn_of_waste(workload, candidate, hardware)
        return
    layouts = fitting_layouts(workload, hardware, candidate.gpus)
    if layouts:
        keeping = f", which keeps {' '.join(workload.kept_settings)}" if workload.kept else ""
        advice = f"Try {' '.join(layouts[0].candidate.overrides(config))}{keeping}"
    else:
        advice = nothing_fits(workload, hardware, candidate.gpus, fewest_gpus(workload, hardware))
    raise UserError(
        f"this layout needs an estimated {needed / 2**30:.0f} GiB on a GPU, "
        f"and {hardware.usable_bytes / 2**30:.0f} are usable. {advice}. To submit it all the same, add --force"
    )


def _warn_of_waste(workload: Workload, candidate: Candidate, hardware: Hardware) -> None:
    """Log a warning if far fewer GPUs would be nearly as fast, or if the passes cannot keep a GPU busy."""
    speed = step_speed(workload, candidate, hardware)
    config = workload.config
    if config.minutes_to_time:  # the advice gives the hours of the whole run
        workload = Workload.of(config.with_time_for(60 * config.minutes_to_time / speed.step_seconds), hardware.gpu)
    fewer = nearly_as_fast(workload, hardware, candidate.gpus, speed.step_seconds)
    warning = waste(workload, candidate, speed, fewer)
    if warning:
        log.warning("%s", warning)
