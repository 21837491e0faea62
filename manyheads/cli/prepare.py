import click

from manyheads.cli.options import change_option, config_arguments, say
from manyheads.launcher.job import LocalJob


@click.command()
@change_option
@config_arguments
def prepare(job: LocalJob, name: str, overrides: tuple[str, ...], change: bool) -> None:
    """Turn text into a vocabulary and training shards."""
    from manyheads.checkpoint.run_config import load_run_config
    from manyheads.launcher import stages

    config = load_run_config(name, overrides, change)
    job.timeout = config.parallel.timeout_seconds
    manifest, unit = stages.prepare_data(config, job), config.task.cls.unit
    say(f"{config.data_dir} holds {manifest.examples:,} {unit}s and a vocabulary of {manifest.vocab_size:,}")
