"""`manyheads plan`."""

from typing import Any

from tabulate import tabulate

from manyheads.config.schema import Config
from manyheads.launcher.planner.forecast import describe_forecast, forecast
from manyheads.launcher.planner.search import fewest_gpus, fitting_layouts, nothing_fits, waste
from manyheads.launcher.planner.workload import Hardware, Workload

_SHOWN = 10


def plan(config: Config, hardware: Hardware, gpus: int) -> dict[str, Any]:
    work = Workload.of(config, hardware.gpu)
    target_tokens = config.train.batch_tokens * work.lengths[1] / max(work.lengths)
    layouts = [
        {
            **{key: value for key, value in choice._asdict().items() if key != "cuts"},
            "memory_gib": {part: size / 2**30 for part, size in {**memory._asdict(), "total": sum(memory)}.items()},
            "bubble": speed.bubble,
            "traffic_gb": {kind: size / 1e9 for kind, size in speed.traffic.items()},
            "step_seconds": speed.step_seconds,
            "tokens_per_second": target_tokens / speed.step_seconds,
            "utilisation": speed.utilisation,
            "warning": waste(work, choice, speed),
            "gpu_hours": speed.step_seconds * config.train.steps * gpus / 3600,
            "overrides": choice.overrides(config),
        }
        for choice, memory, speed in fitting_layouts(work, hardware, gpus)
    ]
    return {
        "parameters": work.model.parameter_count(),
        "gpus": gpus,
        "usable_gib": hardware.usable_bytes / 2**30,
        "estimated": True,
        "layouts": layouts,
        "fewest_gpus": None if layouts else fewest_gpus(work, hardware),
        "forecast": forecast(config),
    }


def describe(plan: dict[str, Any]) -> str:
    lines = [
        f"{plan['parameters']:,} parameters on {plan['gpus']} GPUs, with {plan['usable_gib']:.0f} GiB usable on each."
    ]
    if not plan["layouts"]:
        return f"{lines[0]}\n{nothing_fits(plan['gpus'], plan['fewest_gpus'])} (an estimate)."
    lines.append("All below are estimates, not measurements. Memory is GiB on the fullest GPU; traffic is GB a step.\n")
    titles = (
        "# tensor pipeline data zero weights gradients optimizer activations total bubble traffic s/step peak GPU-hours"
    )
    rows = []
    for number, layout in enumerate(plan["layouts"][:_SHOWN], 1):
        rows.append(
            [str(value) for value in (number, *(layout[key] for key in ("tensor", "pipeline", "data", "zero")))]
            + [f"{size:.1f}" for size in layout["memory_gib"].values()]
            + [f"{layout['bubble']:.0%}", f"{sum(layout['traffic_gb'].values()):.1f}"]
            + [f"{layout['step_seconds']:.3f}", f"{layout['utilisation']:.0%}", f"{layout['gpu_hours']:,.0f}"]
        )
    lines += [tabulate(rows, titles.split(), "plain", disable_numparse=True, stralign="right"), ""]
    lines += [
        f"{number:>2}  {' '.join(layout['overrides'])}" for number, layout in enumerate(plan["layouts"][:_SHOWN], 1)
    ]
    if warning := plan["layouts"][0]["warning"]:
        lines += ["", warning]
    return "\n".join([*lines, "", describe_forecast(plan["forecast"])])
