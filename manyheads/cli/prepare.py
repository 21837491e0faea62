"""The `manyheads prepare` command."""

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import change_option, config_arguments, say
from manyheads.ranks.job import LocalJob


@click.command()
@change_option
@config_arguments
@click.option("--model-work", is_flag=True, help="Only translate and score the corpora that need another model.")
def prepare(job: LocalJob, name: str, overrides: tuple[str, ...], change: bool, model_work: bool) -> None:
    """Turn text into a vocabulary and training shards."""
    with importing_quickly():
        from manyheads.checkpoint.run_config import load_run_config
        from manyheads.fitting.fitter import Fitter
        from manyheads.workflow import stages
        from manyheads.workflow.model_work import do_pending

    config = load_run_config(name, overrides, change, Fitter.for_job(job))
    job.timeout = config.parallel.timeout_seconds
    do_pending(config, job)
    if model_work:
        return
    manifest = stages.prepare_data(config, job)
    unit = config.task.cls.nouns.example
    say(f"{config.data_dir} holds {manifest.examples:,} {unit}s and a vocabulary of {manifest.vocab_size:,}")
