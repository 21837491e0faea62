"""The `manyheads example` command."""

import click

from manyheads.errors import UserError


@click.command()
@click.argument("name", required=False)
def example(name: str | None) -> None:
    """Print a shipped config, sweep, cluster file or batch script, to copy and edit. Or list their names."""
    from manyheads.config.loading import shipped_folder

    configs = shipped_folder("configs")
    slurm = shipped_folder("slurm")
    paths = [*configs.glob("*.yaml"), *configs.glob("sweeps/*.yaml"), *slurm.glob("clusters/*.yaml")]
    files = {path.stem: path for path in (*sorted(paths), slurm / "by-hand.sbatch")}
    if name is None:
        click.echo("\n".join(f"{stem:<20}{path}" for stem, path in files.items()))
    elif name in files:
        click.echo(files[name].read_text(), nl=False)
    else:
        raise UserError(f"there is no example {name}. There are {', '.join(files)}")
