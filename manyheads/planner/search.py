"""The planner's searches for a run that is about to start: its layout, its recomputed layers, and whether it fits."""

import logging

from manyheads.backends.gpus import Gpu
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.planner.advice import conflict, nothing_fits, waste
from manyheads.planner.counts import fewest_gpus, nearly_as_fast
from manyheads.planner.memory import peak_memory, rank_memory, recomputed
from manyheads.planner.ranking import fitting_layouts
from manyheads.planner.speed import step_speed
from manyheads.planner.workload import Candidate, Hardware, Workload

log = logging.getLogger(__name__)


def layers_within_budget(config: Config, data: int, gpu: Gpu | None) -> tuple[int, ...]:
    """Return the numbers of the layers to recompute, so that activations keep within `parallel.activation_gib`."""
    work = Workload.of(config, gpu)
    choice = Candidate.of(config, data)
    layers = tuple(sorted(layer for share in work.shares(choice) for layer in recomputed(work, choice, share)))
    needed = max(rank_memory(work, choice, share).activations for share in work.shares(choice)) / 2**30
    if needed > (choice.activation_gib or needed):
        log.warning(
            "Even with every layer recomputed, activations take an estimated %.3g GiB, over parallel.activation_gib=%g."
            " Lower train.micro_batch_tokens",
            *(needed, choice.activation_gib),
        )
    return layers


def settle_auto(config: Config, hardware: Hardware, gpus: int) -> Config:
    """Return the config with the planner's first choice in place of `parallel: auto`. Warn if it wastes the GPUs."""
    work = Workload.of(config, hardware.gpu)
    layouts = fitting_layouts(work, hardware, gpus)
    if not layouts:
        reason = conflict(work, hardware, gpus) or nothing_fits(work, hardware, gpus, fewest_gpus(work, hardware))
        raise UserError(f"parallel=auto: {reason}")
    choice = layouts[0].choice
    keeping = f", keeping {' '.join(work.kept_settings)}" if work.kept else ""
    log.info("parallel=auto chose %s%s", " ".join(choice.overrides(config)), keeping)
    _warn_of_waste(work, choice, hardware)
    return choice.applied_to(config)


def check_fits(config: Config, hardware: Hardware, data: int) -> None:
    """Refuse a layout that is estimated not to fit, with one that does. Warn of one that wastes the GPUs."""
    work = Workload.of(config, hardware.gpu)
    choice = Candidate.of(config, data)
    needed = sum(peak_memory(work, choice))
    if needed <= hardware.usable_bytes:
        _warn_of_waste(work, choice, hardware)
        return
    layouts = fitting_layouts(work, hardware, choice.gpus)
    if layouts:
        keeping = f", which keeps {' '.join(work.kept_settings)}" if work.kept else ""
        advice = f"Try {' '.join(layouts[0].choice.overrides(config))}{keeping}"
    else:
        advice = nothing_fits(work, hardware, choice.gpus, fewest_gpus(work, hardware))
    raise UserError(
        f"this layout needs an estimated {needed / 2**30:.0f} GiB on a GPU, "
        f"and {hardware.usable_bytes / 2**30:.0f} are usable. {advice}. To submit it all the same, add --force"
    )


def _warn_of_waste(work: Workload, choice: Candidate, hardware: Hardware) -> None:
    speed = step_speed(work, choice, hardware)
    fewer = nearly_as_fast(work, hardware, choice.gpus, speed.step_seconds)
    warning = waste(work, choice, speed, fewer)
    if warning:
        log.warning("%s", warning)
