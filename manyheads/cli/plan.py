"""The `manyheads plan` command."""

import json
from pathlib import Path
from typing import Any

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import AMOUNT, PATH, RANKS, RANKS_OF_A_NODE, overrides_argument, say


@click.command()
@click.argument("name", metavar="CONFIG")
@overrides_argument
@click.option("--gpus", type=RANKS, required=True, help="Plan for this many GPUs in all.")
@click.option(
    "--gpu", metavar="KIND", help="Plan for this kind of GPU, such as v100-16gb, a100, l40s, h100, h200 or b200."
)
@click.option(
    "--gpu-memory",
    type=AMOUNT,
    metavar="GIB",
    help="Give each GPU's memory, for a kind that is not known or to change a known kind's.",
)
@click.option(
    "--gpus-per-node",
    type=RANKS_OF_A_NODE,
    default=8,
    show_default=True,
    help="Plan for nodes with this many GPUs each.",
)
@click.option(
    "--link-bandwidth",
    type=AMOUNT,
    metavar="GB/S",
    help="Give the bandwidth between the GPUs of one node.  [default: the GPU's]",
)
@click.option(
    "--network-bandwidth",
    type=AMOUNT,
    metavar="GB/S",
    help="Give the bandwidth between nodes, for each GPU.  [default: 25]",
)
@click.option(
    "--rates",
    type=PATH,
    metavar="FILE",
    help="Estimate from the rates in this file, as `make gpu` measured them.  [default: assumed ones]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON, with every layout that fits.")
def plan(name: str, overrides: tuple[str, ...], gpus: int, rates: Path | None, as_json: bool, **flags: Any) -> None:
    """Estimate which layouts fit on some GPUs, and which is fastest."""
    with importing_quickly():
        from manyheads.checkpoint.run_config import load_run_config
        from manyheads.planner import plan as planner
        from manyheads.planner.workload import Hardware

    keys = ("gpu", "gpu_memory", "gpus_per_node", "link_bandwidth", "network_bandwidth")
    hardware_flags = [flags[key] for key in keys]
    config = load_run_config(name, overrides)
    hardware = Hardware.measured(rates, *hardware_flags) if rates else Hardware.of(*hardware_flags)
    result = planner.plan(config, hardware, gpus)
    say(json.dumps(result) if as_json else planner.describe(result))
