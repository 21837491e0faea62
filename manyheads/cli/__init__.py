"""The `manyheads` command, with one file for each of its own. They import as they run, so that `--help` is quick."""

from pkgutil import resolve_name

import click

from manyheads import __version__
from manyheads.errors import Failure, explained
from manyheads.ranks.job import current_job
from manyheads.ranks.logs import log_to_console
from manyheads.ranks.machine import let_waiting_threads_sleep

_COMMANDS = """
run prepare train branch average evaluate translate generate predict rescore score compare
import_ extend trim prune export verify plan rehearse submit status cancel example
"""


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, context: click.Context) -> None:
        let_waiting_threads_sleep()
        job = context.obj = current_job()
        log_to_console(job.rank)
        try:
            with explained():
                super().invoke(context)
                job.finish()
        except Failure as failure:
            job.fail(failure)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Train the Transformer of "Attention Is All You Need", from raw text to BLEU.

    CONFIG is a YAML file or the name of a shipped config. Start with: manyheads run quickstart
    """


for _name in _COMMANDS.split():
    main.add_command(resolve_name(f"manyheads.cli.{_name}:{_name}"))
