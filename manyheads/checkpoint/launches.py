"""The record of each time that a run's ranks were started, and of each allocation that SLURM gave it."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from manyheads.errors import Damaged
from manyheads.files import Record


class Launch(Record):
    """One start of a run's ranks, and how far they came. Its times are in seconds since 1970."""

    name: str  # by which launches sort
    began: float
    updated: float
    has_ended: bool = False  # or else it is still training, or was killed
    first_step: int  # that it resumed from
    step: int
    saved: int  # the newest step in a checkpoint or a snapshot
    given_up: int = 0  # steps, by rollbacks
    seconds: dict[str, float] = {}  # by what they were spent on
    gpus: int = 0
    is_submitted: bool = False  # so that its time lies within an `Allocation`
    share_of_nodes: float = 1  # of that allocation's, which it trained on
    recovery: str = ""  # the fault that made it necessary

    @staticmethod
    def folder(run_dir: Path) -> Path:
        """Return the folder of a run's launches."""
        return run_dir / "logs" / "launches"

    def save(self, run_dir: Path) -> None:
        """Write the record into the run's folder."""
        self.folder(run_dir).mkdir(parents=True, exist_ok=True)
        self.write(self.folder(run_dir) / f"{self.name}.json")


class Allocation(NamedTuple):
    """The time for which one attempt of a training job held its nodes, as its batch script has noted it."""

    began: float
    updated: float
    gpus: float


def launches_of(run_dir: Path) -> list[Launch]:
    """Return a run's launches, oldest first, but for any whose record is damaged."""
    launches = []
    for path in sorted(Launch.folder(run_dir).glob("[0-9]*.json")):
        with suppress(Damaged):
            launches.append(Launch.read(path))
    return launches


def allocations_of(run_dir: Path) -> list[Allocation]:
    """Return a run's allocations, oldest first, but for any whose note cannot be read."""
    allocations = []
    for path in run_dir.glob("slurm/attempts/*/*/allocation"):
        with suppress(OSError, TypeError, ValueError):
            allocations.append(Allocation(*map(float, path.read_text().split())))
    return sorted(allocations)
