"""The `manyheads plan` command."""

import json
from itertools import takewhile
from pathlib import Path
from typing import Any

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import AMOUNT, PATH, RANKS, RANKS_OF_A_NODE, FiniteRange, say


@click.command()
@click.argument("arguments", nargs=-1, required=True, metavar="CONFIG... [KEY=VALUE]...")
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
@click.option(
    "--pairs", type=AMOUNT, metavar="N", help="Plan for a corpus of N pairs, such as 5e7, that is not there yet."
)
@click.option(
    "--failures",
    type=FiniteRange(0, 1e6),
    metavar="N",
    help="Estimate goodput at N failures a year for each GPU.  [default: 0.17, as Meta reports]",
)
@click.option("--json", "as_json", is_flag=True, help="Print each plan as a line of JSON, with every layout that fits.")
def plan(arguments: tuple[str, ...], gpus: int, rates: Path | None, as_json: bool, **flags: Any) -> None:
    """Estimate which layouts fit on some GPUs, and which is fastest. Several configs are set side by side.

    CONFIG may also be the config.json of a model of transformers.
    """
    with importing_quickly():
        from manyheads.fitting.fitter import Fitter
        from manyheads.fitting.machine import Machine
        from manyheads.planner import plan as planner
        from manyheads.planner.hardware import Hardware
        from manyheads.planner.published import load_config_to_plan

    keys = ("gpu", "gpu_memory", "gpus_per_node", "link_bandwidth", "network_bandwidth")
    hardware_flags = [flags.pop(key) for key in keys]
    first, *others = arguments
    names = [first, *takewhile(lambda word: "=" not in word, others)]
    hardware = Hardware.measured(rates, *hardware_flags) if rates else Hardware.of(*hardware_flags)
    fitter = Fitter(lambda *_: Machine.of_gpus(hardware.gpu, gpus), pairs=flags["pairs"])
    configs = {name: load_config_to_plan(name, arguments[len(names) :], fitter) for name in names}
    given = {key: value for key, value in flags.items() if value is not None}
    plans = {name: planner.plan(config, hardware, gpus, **given) for name, config in configs.items()}
    if as_json:
        say("\n".join(json.dumps({"config": name} | each) for name, each in plans.items()))
    else:
        say(planner.describe_several(plans) if len(plans) > 1 else planner.describe(plans[first]))
