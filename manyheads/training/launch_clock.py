"""Keeping the record of this launch: how far it has come, and what its time went on."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from manyheads.checkpoint.goodput import time_spent
from manyheads.checkpoint.launches import Launch, allocations_of, launches_of
from manyheads.parallel.grid import Grid
from manyheads.training.supervision import launch_plan

_SECONDS_BETWEEN_RECORDS = 1.0
_SMOOTHING = 0.05  # the newest step's share in the time that a step is expected to take


class LaunchClock:
    """The clock of one launch. On the main rank, a thread writes its record, so that a kill loses little of it."""

    def __init__(self, run_dir: Path, grid: Grid, name: str, step: int) -> None:
        """Begin the record of the launch of this name, which goes on after `step`."""
        plan = launch_plan() if grid.is_main else None
        self._run_dir = run_dir
        self._earlier = launches_of(run_dir) if grid.is_main else []
        self._allocations = allocations_of(run_dir) if grid.is_main else []
        began = psutil.Process(os.getpid()).create_time()
        if self._earlier:  # one process may train several times
            began = max(began, self._earlier[-1].updated)
        self.launch = Launch(
            name=name,
            began=began,
            updated=time.time(),
            first_step=step,
            step=step,
            saved=step,
            gpus=0 if grid.backend.on_host else grid.world.size,
            is_submitted=bool(plan),
            share_of_nodes=len(plan.nodes) / plan.allocated if plan else 1,
            recovery=plan.recovery if plan else self._unrecorded_end(),
        )
        self._since = began
        self._a_step = 0.0
        self._pause: tuple[str, float] | None = None  # the cause that time goes on now, and since when
        self._is_over = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="launch record", daemon=True)
        if grid.is_main:
            self._now().save(run_dir)
            self._writer.start()

    def _unrecorded_end(self) -> str:
        """Return a phrase for the fault that has ended the launch before, if it did not end in good order."""
        return "the ranks failed or were killed" if self._earlier and not self._earlier[-1].has_ended else ""

    @property
    def recoveries(self) -> int:
        """The count of the run's launches that followed a fault, with this one. Only the main rank knows it."""
        return sum(bool(launch.recovery) for launch in (*self._earlier, self.launch))

    def spend(self, cause: str) -> None:
        """Count the time since the last call as spent on this cause."""
        now = time.time()
        self._add(cause, now - self._since)
        if cause == "steps":
            self._a_step += (now - self._since - self._a_step) * (_SMOOTHING if self._a_step else 1)
        self._since = now

    @contextmanager
    def aside(self, cause: str) -> Iterator[None]:
        """Count the block's time as spent on this cause, and leave it out of the next `spend`."""
        began = time.time()
        self._pause = (cause, began)
        yield
        self._pause = None
        spent = time.time() - began
        self._add(cause, spent)
        self._since += spent

    def _add(self, cause: str, spent: float) -> None:
        seconds = self.launch.seconds  # which the writing thread may be reading, so it is replaced and not changed
        self.launch.seconds = seconds | {cause: seconds.get(cause, 0) + spent}

    def metrics(self, steps_left: int) -> dict[str, float]:
        """Return the run's shares of time so far, and an estimate of the hours that these steps will take."""
        launch = self._now()
        allocations = list(self._allocations)
        if launch.is_submitted and allocations:
            allocations[-1] = allocations[-1]._replace(updated=launch.updated)
        spent = time_spent([*self._earlier, launch], allocations)
        training = sum(seconds for cause, seconds in launch.seconds.items() if cause != "starting")
        with_pauses = self._a_step * training / (launch.seconds.get("steps") or 1)
        return {
            **{f"goodput/{cause}": share for cause, share in spent.shares.items()},
            **({"run/gpu_hours": spent.gpu_hours} if launch.gpus else {}),
            "run/hours_left": steps_left * with_pauses / 3600,
            "run/recoveries": self.recoveries,
        }

    def _now(self) -> Launch:
        """Return the record as it stands. Should the launch end here, the time since its last step was a fault's."""
        now = time.time()
        seconds = self.launch.seconds
        idle = max(now - self._since - 2 * self._a_step, 0)
        if pause := self._pause:
            cause, began = pause
            seconds = seconds | {cause: seconds.get(cause, 0) + now - began}
        else:
            seconds = seconds | {"faults" if "starting" in seconds else "starting": idle}
        return self.launch.model_copy(update={"updated": now, "seconds": seconds})

    def _keep_writing(self) -> None:
        while not self._is_over.wait(_SECONDS_BETWEEN_RECORDS):
            self._write()

    def _write(self) -> None:
        with suppress(OSError):  # the next save names the cause
            self._now().save(self._run_dir)

    def close(self) -> None:
        """Write the record for the last time."""
        self._is_over.set()
        if self._writer.is_alive():
            self._writer.join()
            self._write()
