"""The `manyheads` command line, with one file for each command, named after it.

Enter at `main` here, which runs every command within a job and reports its failure. Read `options.py` first, for the
options that commands share, and then a short command such as `run.py`. A command imports what it needs as it runs, so
that `--help` is quick. The manual's reference of commands is generated from the docstrings and help texts.
"""

from pkgutil import resolve_name

import click

from manyheads import __version__
from manyheads.errors import Failure, explained
from manyheads.ranks.job import current_job
from manyheads.ranks.logs import log_to_console
from manyheads.ranks.machine import let_waiting_threads_sleep

_COMMANDS = """
run prepare train branch average evaluate translate serve generate predict rescore align score compare
import_ extend trim prune merge adapt export verify plan rehearse submit status change cancel clean example
"""


class _Commands(click.Group):
    """The group of commands, which lists them in the order of `_COMMANDS` and runs each within the current job."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, context: click.Context) -> None:
        """Run the chosen command with the current job as the context's object. Report any failure, and exit."""
        let_waiting_threads_sleep()
        job = current_job()
        context.obj = job
        log_to_console(job.rank)
        try:
            with explained():
                super().invoke(context)
                job.finish()
        except Failure as failure:
            job.fail(failure)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
@click.option("--local_rank", hidden=True, expose_value=False)  # DeepSpeed's launcher adds it
def main() -> None:
    """Train the Transformer of "Attention Is All You Need", from raw text to BLEU.

    CONFIG is a YAML file or the name of a shipped config. Start with: manyheads run quickstart
    """


for _name in _COMMANDS.split():
    main.add_command(resolve_name(f"manyheads.cli.{_name}:{_name}"))
