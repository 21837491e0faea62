"""What the planner tells the user when GPUs are wasted, or when no layout serves."""

from dataclasses import replace

from manyheads.planner.candidates import allowed_layouts, fixes_gpus, obstacle
from manyheads.planner.counts import MOST_GPUS
from manyheads.planner.ranking import Estimate, fitting_layouts
from manyheads.planner.speed import Speed
from manyheads.planner.workload import Candidate, Hardware, Workload
from manyheads.wording import plural

_MOST_STARVED = 0.25


def waste(work: Workload, choice: Candidate, speed: Speed, fewer: Estimate | None) -> str | None:
    """Return a warning if `fewer` GPUs are nearly as fast as this layout, or if its passes cannot keep a GPU busy."""
    is_starved = speed.starved >= _MOST_STARVED
    waiting = (
        f"with {work.pass_tokens(choice):,.0f} tokens a pass, each waits an estimated {speed.starved:.0%} of the pass "
        "for the host to launch its kernels"
    )
    if fewer:
        hours = work.gpu_hours(choice, speed.step_seconds)
        fewer_hours = work.gpu_hours(fewer.choice, fewer.speed.step_seconds)
        comparison = "faster than" if fewer.speed.step_seconds < speed.step_seconds else "nearly as fast as"
        cause = f": {waiting}" if is_starved else ""
        means = "with these in place of your keys, which fix the count of GPUs:" if fixes_gpus(work) else "with"
        return (
            f"This wastes the GPUs{cause}.\n"
            f"{plural(fewer.choice.gpus, 'GPU')} would be {comparison} these {choice.gpus:,}: an estimated "
            f"{fewer.speed.step_seconds:.3f} s a step against {speed.step_seconds:.3f}, and {fewer_hours:,.0f} "
            f"GPU-hours against {hours:,.0f}, {means}\n    {' '.join(fewer.choice.overrides(work.config))}"
        )
    if not is_starved:
        return None
    if work.passes(choice) > 1:
        return f"This wastes the GPUs: {waiting}. Raise train.micro_batch_tokens if it fits."
    remedy = "Use fewer GPUs, or raise train.batch_tokens" if choice.gpus > 1 else "Raise train.batch_tokens"
    return f"This wastes the GPUs: {waiting}. {remedy}."


def conflict(work: Workload, hardware: Hardware, gpus: int) -> str | None:
    """Return a message if the kept keys rule out every layout on this many GPUs, whatever their memory."""
    if any(allowed_layouts(work, hardware, gpus)):
        return None
    if not any(allowed_layouts(replace(work, kept={}), hardware, gpus)):
        return None  # the count of GPUs is at fault, and not the keys
    return (
        f"no layout on {plural(gpus, 'GPU')} can keep {' '.join(work.kept_settings)}: "
        f"{obstacle(work, hardware, gpus)}. Change those keys, or leave them out for the planner to choose"
    )


def nothing_fits(work: Workload, hardware: Hardware, gpus: int, fewest: int | None) -> str:
    """Say that no layout fits, how many GPUs would do, and what would fit if the kept keys could change."""
    keeping = f" that keeps {' '.join(work.kept_settings)}" if work.kept else ""
    more = f"the fewest that do are {fewest}" if fewest else f"nor on {MOST_GPUS}"
    message = f"No layout{keeping} fits on {plural(gpus, 'GPU')}; {more}"
    free = fitting_layouts(replace(work, kept={}), hardware, gpus) if work.kept else []
    if free:
        message += f". With other values for those keys, this fits: {' '.join(free[0].choice.overrides(work.config))}"
    return message
