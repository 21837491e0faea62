"""The `manyheads submit` command."""

import click

from manyheads.cli.options import RANKS, change_option, say


@click.command()
@click.argument("arguments", nargs=-1, required=True, metavar="CONFIG... [KEY=VALUE]...")
@click.option(
    "--cluster",
    required=True,
    metavar="FILE",
    help="Use this cluster file, or the example with this name: cpu, gpu or container.",
)
@click.option(
    "--nodes", type=RANKS, help="Train on this many nodes.  [default: as last time, or the fewest that hold the layout]"
)
@click.option(
    "--sweep",
    "sweeps",
    multiple=True,
    metavar="KEY=A,B,...",
    help="Queue a run for each of the key's values, or for each entry of a sweep file. It may be repeated.",
)
@click.option("--dry-run", is_flag=True, help="Write and print the scripts, and submit nothing.")
@click.option("--force", is_flag=True, help="Submit a layout even if it is estimated not to fit.")
@change_option
def submit(
    arguments: tuple[str, ...],
    cluster: str,
    nodes: int | None,
    sweeps: tuple[str, ...],
    dry_run: bool,
    force: bool,
    change: bool,
) -> None:
    """Queue a run, or a sweep, on SLURM: from raw text to scores.json."""
    from manyheads.launcher.slurm.cluster import load_cluster
    from manyheads.launcher.slurm.submit import fitter_for, submit
    from manyheads.launcher.slurm.sweep import plan_runs

    site = load_cluster(cluster)
    runs = plan_runs(arguments, sweeps, change, fitter_for(site, nodes))
    say(submit(runs, site, nodes, dry_run, force))
