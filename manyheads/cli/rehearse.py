"""The `manyheads rehearse` command."""

import click

from manyheads.cli.options import overrides_argument, say


@click.command()
@click.argument("name", metavar="CONFIG")
@overrides_argument
@click.option(
    "--rank",
    "ranks",
    type=click.IntRange(min=0),
    multiple=True,
    help="Rehearse the rank with this number, counted from 0. It may be repeated.  "
    "[default: one each of the first, middle and last stage]",
)
def rehearse(name: str, overrides: tuple[str, ...], ranks: tuple[int, ...]) -> None:
    """Run one step of ranks of any layout here, on fake tensors.

    CONFIG may also be the config.json of a model of transformers.
    """
    from manyheads.fitting.fitter import Fitter
    from manyheads.planner.published import load_config_to_plan
    from manyheads.planner.rehearsal import rehearse

    for line in rehearse(load_config_to_plan(name, overrides, Fitter()), ranks):
        say(line)
