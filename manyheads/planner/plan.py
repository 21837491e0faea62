"""The `manyheads plan` command: the layouts that fit on a count of GPUs, as values for JSON and as text."""

from typing import Any

from tabulate import tabulate

from manyheads.config.checks import check_model_parts
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.planner.advice import conflict, nothing_fits, waste
from manyheads.planner.counts import fewest_gpus, nearly_as_fast
from manyheads.planner.forecast import describe_forecast, forecast, with_estimated_steps
from manyheads.planner.goodput import FAILURES_A_GPU_YEAR, describe_goodput, goodput
from manyheads.planner.hardware import Hardware
from manyheads.planner.ranking import Estimate, fitting_layouts
from manyheads.planner.workload import Workload
from manyheads.ranks.layout import check_sizes
from manyheads.wording import plural

_SHOWN = 10


def plan(
    config: Config, hardware: Hardware, gpus: int, pairs: float | None = None, failures: float = FAILURES_A_GPU_YEAR
) -> dict[str, Any]:
    """Return the plan for this many GPUs, as `--json` prints it: the layouts that fit, warnings and a forecast.

    `pairs` is the size of a corpus that is not there yet. `failures` are those of one GPU in a year.
    """
    check_model_parts(config)
    config = with_estimated_steps(config, pairs)
    workload = Workload.of(config, hardware.gpu)
    if "micro_batch_tokens" in workload.kept:
        check_sizes(config, workload.manifest)
    problem = conflict(workload, hardware, gpus)
    if problem:
        raise UserError(problem)
    estimates = fitting_layouts(workload, hardware, gpus)
    if estimates and config.minutes_to_time:
        config = config.with_time_for(60 * config.minutes_to_time / estimates[0].speed.step_seconds)
        workload = Workload.of(config, hardware.gpu)
    fewest = None
    fewer = None
    if estimates:
        best = estimates[0]
        fewer = nearly_as_fast(workload, hardware, gpus, best.speed.step_seconds)
        warning = waste(workload, best.candidate, best.speed, fewer)
    else:
        fewest = fewest_gpus(workload, hardware)
        warning = nothing_fits(workload, hardware, gpus, fewest)
    return {
        "parameters": workload.model.parameter_count(),
        "gpus": gpus,
        "usable_gib": hardware.usable_bytes / 2**30,
        "estimated": True,
        "kept": workload.kept_settings,
        "rates": {"measured": hardware.rates.measured, "assumed": hardware.rates.assumed},
        "layouts": [_layout_entry(workload, estimate) for estimate in estimates],
        "warning": warning,
        "nearly_as_fast": _layout_entry(workload, fewer) if fewer else None,
        "fewest_gpus": fewest,
        "forecast": forecast(config, pairs),
        "steps": config.train.steps,
        "goodput": goodput(workload, gpus, estimates[0].speed.step_seconds, failures) if estimates else None,
    }


def _layout_entry(workload: Workload, estimate: Estimate) -> dict[str, Any]:
    """Return one layout's settings and estimates as values for JSON."""
    candidate, memory, speed = estimate
    target_tokens = workload.step_tokens * workload.stored_lengths[1] / max(workload.stored_lengths)
    return {
        "gpus": candidate.gpus,
        **{key: value for key, value in candidate._asdict().items() if key != "cuts"},
        "memory_gib": {part: size / 2**30 for part, size in {**memory._asdict(), "total": sum(memory)}.items()},
        "bubble": speed.bubble,
        "traffic_gb": {kind: size / 1e9 for kind, size in speed.traffic.items()},
        "step_seconds": speed.step_seconds,
        "tokens_per_second": target_tokens / speed.step_seconds,
        "utilisation": speed.utilisation,
        "warning": waste(workload, candidate, speed, None),
        "gpu_hours": workload.gpu_hours(candidate, speed.step_seconds),
        "overrides": candidate.overrides(workload.config),
    }


def describe(plan: dict[str, Any]) -> str:
    """Return a plan as the text that the command prints."""
    gpus = plural(plan["gpus"], "GPU")
    lines = [f"{plan['parameters']:,} parameters on {gpus}, with {plan['usable_gib']:.0f} GiB usable on each."]
    if not plan["layouts"]:
        return "\n".join([*lines, plan["warning"], "These are estimates, not measurements."])
    if plan["kept"]:
        lines.append(f"Kept as you set them: {' '.join(plan['kept'])}")
    lines.append("All below are estimates, not measurements. Memory is GiB on the fullest GPU; traffic is GB a step.")
    lines += [_describe_rates(plan["rates"]), ""]
    shown = plan["layouts"][:_SHOWN]
    lines += [_table(shown), ""]
    lines += [f"{number:>2}  {' '.join(layout['overrides'])}" for number, layout in enumerate(shown, 1)]
    lines += ["", describe_forecast(plan["forecast"]), "", describe_goodput(plan["goodput"])]
    if plan["warning"]:  # last, where it stays on the screen
        lines += ["", plan["warning"]]
    return "\n".join(lines)


def describe_several(plans: dict[str, dict[str, Any]]) -> str:
    """Return a table that sets the fastest layouts of several configs side by side, and their warnings."""
    titles = "config parameters tensor pipeline data zero GiB s/step steps passes goodput days GPU-hours"
    rows = []
    for name, plan in plans.items():
        row = [name, f"{plan['parameters']:,}"]
        for best in plan["layouts"][:1]:
            hours = best["gpu_hours"] / plan["goodput"]["share"]
            passes = plan["forecast"]["passes"]
            row += [str(best[key]) for key in ("tensor", "pipeline", "data", "zero")]
            row += [f"{best['memory_gib']['total']:.1f}", f"{best['step_seconds']:.3f}", f"{plan['steps']:,}"]
            row += [f"{passes:,.1f}" if passes else "", f"{plan['goodput']['share']:.1%}"]
            row += [f"{hours / plan['gpus'] / 24:,.1f}", f"{hours:,.0f}"]
        rows.append(row + [""] * (len(titles.split()) - len(row)))
    return "\n".join(
        [
            "All below are estimates, not measurements. The days and GPU-hours allow for failures and saving.",
            tabulate(rows, titles.split(), "plain", disable_numparse=True, stralign="right"),
            *(f"\n{name}: {plan['warning']}" for name, plan in plans.items() if plan["warning"]),
        ]
    )


def _describe_rates(rates: dict[str, dict[str, float]]) -> str:
    """Return text that says which of the hardware's rates were measured, and which assumed."""
    if not rates["measured"]:
        return "All rates are assumed. `make gpu` measures them, for --rates."
    measured = ", ".join(f"{name} {value:.3g}" for name, value in rates["measured"].items())
    assumed = ", ".join(f"{name} {value:.3g}" for name, value in rates["assumed"].items())
    return f"Measured rates: {measured}.\nAssumed rates: {assumed or 'none'}."


def _table(layouts: list[dict[str, Any]]) -> str:
    """Return the layouts as a text table, with a numbered row for each."""
    splits = ["tensor", "pipeline", "data", *(["context"] if any(layout["context"] > 1 for layout in layouts) else [])]
    titles = (
        f"# {' '.join(splits)} zero weights gradients optimizer activations total bubble traffic s/step peak GPU-hours"
    )
    rows = []
    for number, layout in enumerate(layouts, 1):
        row = [str(number)]
        row += [str(layout[key]) for key in (*splits, "zero")]
        row += [f"{size:.1f}" for size in layout["memory_gib"].values()]
        row += [f"{layout['bubble']:.0%}", f"{sum(layout['traffic_gb'].values()):.1f}"]
        row += [f"{layout['step_seconds']:.3f}", f"{layout['utilisation']:.0%}", f"{layout['gpu_hours']:,.0f}"]
        rows.append(row)
    return tabulate(rows, titles.split(), "plain", disable_numparse=True, stralign="right")
