"""What the planner tells the user when GPUs are wasted, or when no layout serves."""

from dataclasses import replace

from manyheads.planner.allowed import allowed_layouts, fixes_gpus, obstacle
from manyheads.planner.candidate import Candidate
from manyheads.planner.counts import MOST_GPUS
from manyheads.planner.hardware import Hardware
from manyheads.planner.ranking import Estimate, fitting_layouts
from manyheads.planner.speed import Speed
from manyheads.planner.workload import Workload
from manyheads.wording import plural

_MOST_STARVED = 0.25  # of a pass, spent waiting for the host


def waste(workload: Workload, candidate: Candidate, speed: Speed, fewer: Estimate | None) -> str | None:
    """Return a warning if `fewer` GPUs are nearly as fast as this layout, or if its passes cannot keep a GPU busy."""
    is_starved = speed.starved >= _MOST_STARVED
    waiting = (
        f"with {workload.pass_tokens(candidate):,.0f} tokens a pass, each waits an estimated "
        f"{speed.starved:.0%} of the pass for the host to launch its kernels"
    )
    if fewer:
        hours = workload.gpu_hours(candidate, speed.step_seconds)
        fewer_hours = workload.gpu_hours(fewer.candidate, fewer.speed.step_seconds)
        comparison = "faster than" if fewer.speed.step_seconds < speed.step_seconds else "nearly as fast as"
        cause = f": {waiting}" if is_starved else ""
        means = "with these in place of your keys, which fix the count of GPUs:" if fixes_gpus(workload) else "with"
        return (
            f"This wastes the GPUs{cause}.\n"
            f"{plural(fewer.candidate.gpus, 'GPU')} would be {comparison} these {candidate.gpus:,}: an estimated "
            f"{fewer.speed.step_seconds:.3f} s a step against {speed.step_seconds:.3f}, and {fewer_hours:,.0f} "
            f"GPU-hours against {hours:,.0f}, {means}\n    {' '.join(fewer.candidate.overrides(workload.config))}"
        )
    if not is_starved:
        return None
    if workload.passes(candidate) > 1:
        return f"This wastes the GPUs: {waiting}. Raise train.micro_batch_tokens if it fits."
    remedy = "Use fewer GPUs, or raise train.batch_tokens" if candidate.gpus > 1 else "Raise train.batch_tokens"
    return f"This wastes the GPUs: {waiting}. {remedy}."


def conflict(workload: Workload, hardware: Hardware, gpus: int) -> str | None:
    """Return a message if the kept keys rule out every layout on this many GPUs, whatever their memory."""
    if any(allowed_layouts(workload, hardware, gpus)):
        return None
    if not any(allowed_layouts(replace(workload, kept={}), hardware, gpus)):
        return None  # the count of GPUs is at fault, and not the keys
    return (
        f"no layout on {plural(gpus, 'GPU')} can keep {' '.join(workload.kept_settings)}: "
        f"{obstacle(workload, hardware, gpus)}. Change those keys, or leave them out for the planner to choose"
    )


def nothing_fits(workload: Workload, hardware: Hardware, gpus: int, fewest: int | None) -> str:
    """Return a message that no layout fits, how many GPUs would do, and what would fit without the kept keys."""
    keeping = f" that keeps {' '.join(workload.kept_settings)}" if workload.kept else ""
    more = f"the fewest that do are {fewest}" if fewest else f"nor on {MOST_GPUS}"
    message = f"No layout{keeping} fits on {plural(gpus, 'GPU')}; {more}"
    without_kept_keys = fitting_layouts(replace(workload, kept={}), hardware, gpus) if workload.kept else []
    if without_kept_keys:
        overrides = without_kept_keys[0].candidate.overrides(workload.config)
        message += f". With other values for those keys, this fits: {' '.join(overrides)}"
    return message
