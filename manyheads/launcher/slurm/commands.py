"""SLURM's own commands. None of these needs its accounting database."""

import subprocess
from collections.abc import Collection
from typing import NamedTuple

from manyheads.errors import UserError
from manyheads.launcher.slurm.environment import environment


class QueuedJob(NamedTuple):
    """What `squeue` says of one job, or of one task of an array."""

    name: str
    state: str
    reason: str
    time_left: str

    @property
    def is_active(self) -> bool:
        """Whether the job has yet to end."""
        ended = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
        return self.state not in ended.split()


def call(*command: str, stdin: str = "", options: Collection[str] = ()) -> str:
    """Run a SLURM command, with no shell, and return its output. A refusal is raised with SLURM's reason.

    `options` are those that its script sets, which the environment must not override.
    """
    try:
        outcome = subprocess.run(
            command, input=stdin, capture_output=True, text=True, errors="replace", env=environment(options)
        )
    except FileNotFoundError:
        raise UserError(
            f"there is no {command[0]} here: use a login node of the cluster, or submit --dry-run"
        ) from None
    if outcome.returncode:
        reasons = [line.removeprefix(f"{command[0]}: ").removeprefix("error: ") for line in outcome.stderr.splitlines()]
        raise UserError(f"{command[0]} refused: {'; '.join(reasons)}")
    return outcome.stdout


def sbatch(*arguments: str, options: Collection[str]) -> str:
    """Submit a batch script, and return the job's id."""
    output = call("sbatch", "--parsable", *arguments, options=options)
    return output.split()[-1].partition(";")[0]  # a cluster's name may follow the id


def queued(job: str) -> dict[str, QueuedJob]:
    """Return what SLURM still knows of a job, or of each task of an array, by id. It forgets ended jobs in minutes."""
    try:
        listing = call("squeue", "--noheader", "--array", "--states=all", f"--jobs={job}", "--format=%i|%j|%T|%r|%L")
    except UserError as error:
        if "Invalid job id" in str(error):
            return {}
        raise
    rows = (line.split("|") for line in listing.splitlines())
    return {row[0]: QueuedJob(*row[1:]) for row in rows if len(row) == 5}
