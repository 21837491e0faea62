"""What a training job's batch script tells its ranks through their environment, and what they tell it of a fault."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from manyheads.errors import Failure, NodeFault
from manyheads.files import Record

LAUNCH_VARIABLE = "MANYHEADS_LAUNCH"  # the folder of this start of the ranks
SNAPSHOTS_VARIABLE = "MANYHEADS_SNAPSHOTS"  # a folder on each node's own memory or disk


class Fault(Record):
    """One rank's account of why it has failed."""

    message: str
    ranks: list[int] = []  # whose nodes it blames
    is_certain: bool = False  # that those nodes are bad
    is_a_hang: bool = False


class LaunchPlan(Record):
    """What the batch script has decided for one start of the ranks."""

    nodes: list[str]
    allocated: int  # nodes, with those that are spare or left out
    overrides: list[str] = []  # of the layout, if the run's own does not fit these nodes
    recovery: str = ""  # the fault that has ended the launch before

    @classmethod
    def of(cls, launch: Path) -> "LaunchPlan":
        """Read the plan in a launch's folder."""
        return cls.read(launch / "plan.json")


def is_supervised() -> bool:
    """Return whether a batch script is there to start the ranks again after a fault."""
    return LAUNCH_VARIABLE in os.environ


def launch_plan() -> LaunchPlan | None:
    """Return the batch script's plan of this start of the ranks, if there is such a script."""
    return LaunchPlan.of(Path(os.environ[LAUNCH_VARIABLE])) if is_supervised() else None


def snapshots_folder() -> Path | None:
    """Return this node's folder for snapshots, if it has been given one."""
    return Path(os.environ[SNAPSHOTS_VARIABLE]) if os.environ.get(SNAPSHOTS_VARIABLE) else None


def node_name() -> str:
    """Return the name of this node, as SLURM has it if this is a job of SLURM's."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def note_training() -> None:
    """Tell the batch script, if there is one, that the ranks are ready for their first step."""
    if is_supervised():
        with suppress(OSError):
            Path(os.environ[LAUNCH_VARIABLE], "training").touch()


def leave_fault(failure: Failure, rank: int) -> None:
    """Tell the batch script, if there is one, why this rank fails and which ranks are to blame."""
    if not is_supervised():
        return
    fault = Fault(message=str(failure).partition("\n")[0])
    if isinstance(failure, NodeFault):
        blame = {"ranks": failure.ranks, "is_certain": failure.is_certain, "is_a_hang": failure.is_a_hang}
        fault = fault.model_copy(update=blame)
    with suppress(OSError):
        fault.write(Path(os.environ[LAUNCH_VARIABLE], f"fault-{rank}.json"))
