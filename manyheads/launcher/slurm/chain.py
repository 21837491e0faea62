"""The record of a submission's jobs, and what is done to them as one: queueing, asking after them, cancelling."""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from manyheads.errors import UserError
from manyheads.files import Record, is_copy_of
from manyheads.launcher.slurm.commands import QueuedJob, call, queued, sbatch

log = logging.getLogger(__name__)

SHARED_STAGES = ("translate", "prepare")  # by all the runs of a sweep


class Chain(Record):
    """The record of the SLURM jobs that one submission queued, kept in the run's or the sweep's folder."""

    name: str  # ends each job's name; SLURM may give an old id to someone else's job
    nodes: int
    save_seconds: int
    jobs: dict[str, str]  # ids by stage, in order
    logs: str  # the folder, relative to the run's
    members: list[str] = []  # a sweep's run folders, by array index
    folder: str = ""  # that the jobs run in. A copy of it must not take them for its own

    @staticmethod
    def file(folder: Path) -> Path:
        """Return the path of the record in a run's or a sweep's folder."""
        return folder / "slurm" / "jobs.json"

    @classmethod
    def of(cls, folder: Path) -> "Chain | None":
        """Read a folder's chain, or return None if the folder was never submitted.

        A copy of a submitted folder has no jobs of its own: a run's gives None, and a sweep's keeps only its members.
        """
        if not cls.file(folder).exists():
            return None
        chain = cls.read(cls.file(folder))
        if not is_copy_of(chain.folder, folder):
            return chain
        return chain.model_copy(update={"jobs": {}}) if chain.members else None

    def member(self, index: int) -> "Chain":
        """Return the chain of one run of a sweep: its tasks of the arrays, and the jobs that all the runs share."""
        jobs = {stage: job if stage in SHARED_STAGES else f"{job}_{index}" for stage, job in self.jobs.items()}
        folder = str(Path(self.folder, self.members[index]))
        return self.model_copy(update={"jobs": jobs, "logs": f"../{self.logs}", "members": [], "folder": folder})

    def queued(self) -> Iterator[tuple[str, str, QueuedJob]]:
        """Yield the stage, id and state of each job or task that SLURM still knows."""
        for stage, job in self.jobs.items():
            for task, state in queued(job).items():
                if state.name == job_name(stage, self.name):
                    yield stage, task, state

    def active(self) -> list[tuple[str, str, QueuedJob]]:
        """Return the stage, id and state of each job or task that has not ended."""
        return [(stage, task, state) for stage, task, state in self.queued() if state.is_active]


def job_name(stage: str, name: str) -> str:
    """Return the name that SLURM shows for one stage of the chain with this name."""
    return f"{stage}-{name}"


def queue_held(
    scripts: dict[str, Path],
    options: Collection[str],
    is_sweep: bool,
    jobs: dict[str, str],
    after_jobs: Collection[str] = (),
) -> None:
    """Submit each script to follow the one before, adding its id to `jobs`. The first is held until released."""
    order = ["--hold"]
    if after_jobs:
        order += [f"--dependency=afterok:{':'.join(after_jobs)}", "--kill-on-invalid-dep=yes"]
    for stage, script in scripts.items():
        jobs[stage] = sbatch(*order, str(script), options=options)
        after = "aftercorr" if is_sweep and stage == "train" else "afterok"
        order = [f"--dependency={after}:{jobs[stage]}", "--kill-on-invalid-dep=yes"]


def cancel(folder: Path) -> str:
    """End the active jobs of a run or a sweep, giving training time to save, and return a message for the user."""
    chain = Chain.of(folder)
    if chain is None:
        raise UserError(f"{folder} was never submitted: it has no slurm/jobs.json")
    if any("_" in job for job in chain.jobs.values()):  # the rest of the sweep needs its data
        chain.jobs = {stage: job for stage, job in chain.jobs.items() if stage not in SHARED_STAGES}
    active = chain.active()
    if not active:
        return f"{folder} has no job queued or running"
    for stage, job, state in reversed(active):
        # Plain scancel would leave only SLURM's KillWait, usually 30 s, to save in.
        gently = ["--batch", "--signal=USR2"] if (stage, state.state) == ("train", "RUNNING") else []
        with suppress(UserError):  # it has just ended
            call("scancel", *gently, job)
    _wait_until_ended(chain)
    return f"Cancelled {', '.join(job for _, job, _ in active)}. To go on from the last checkpoint, submit again"


def _wait_until_ended(chain: Chain) -> None:
    """Wait up to `save_seconds` for the jobs to end. Cancel outright any that is pending, or that outlasts the wait."""
    log.info("Waiting for the jobs to end; training has up to %d s to save", chain.save_seconds)
    deadline = time.monotonic() + chain.save_seconds
    while left := chain.active():
        for _, job, state in left:
            if state.state == "PENDING" or (state.state != "COMPLETING" and time.monotonic() > deadline):
                call("scancel", job)
        if time.monotonic() > deadline:
            break
        time.sleep(1)
