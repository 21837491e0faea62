"""The processes that run a command: this one with ranks that it starts, or the ranks that torchrun started."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from manyheads.errors import TIMEOUT_SECONDS, Diverged, Failure, Stopped, UserError, explained
from manyheads.training.stopping import leave_marker
from manyheads.workers import Workers

if TYPE_CHECKING:  # these import torch, which a command may never need
    from manyheads.parallel.group import Group
    from manyheads.ranks.layout import Layout
    from manyheads.ranks.rank import Rank, RankWork

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def current_job() -> "LocalJob":
    """Return a `TorchrunJob` if the environment shows that a launcher started this process, and else a `LocalJob`."""
    if "LOCAL_SIZE" in os.environ and "CROSS_RANK" in os.environ:  # as DeepSpeed's launcher names it
        os.environ.setdefault("LOCAL_WORLD_SIZE", os.environ["LOCAL_SIZE"])
    if all(name in os.environ for name in ("RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")):
        return TorchrunJob()
    return LocalJob()


class LocalJob(Workers):
    """A command that runs in one process, which starts ranks on this machine whenever it needs them."""

    timeout = TIMEOUT_SECONDS

    def on_ranks(self, work: "RankWork[Result]", layout: "Layout", preload: Sequence[str] = ()) -> Result:
        """Run `work` on every rank of the layout, and return its result: rank 0's, if the ranks are started here.

        The `preload` modules are imported first, and only once for ranks that are forked.
        """
        from manyheads.ranks.local_ranks import start_local_ranks

        return start_local_ranks(work, layout, self.timeout, preload)

    def wait_for_all(self) -> None:
        """Wait for the job's other processes, if it has any, so that none leaves while another may talk to it."""

    def finish(self) -> None:
        """End the job after the command has done its work. A single process has nothing to do for that."""

    def fail(self, failure: Failure) -> NoReturn:
        """Report the failure, and end this process with its exit code."""
        _report(failure)
        sys.exit(failure.exit_code)


class TorchrunJob(LocalJob):
    """A command that torchrun started once for each rank. This process joins the others when it first needs them."""

    def __init__(self) -> None:
        self.rank = int(os.environ["RANK"])
        self.count = int(os.environ["WORLD_SIZE"])
        self.ranks = self.count

    @cached_property
    def _member(self) -> "Rank":
        """This process as a rank. The first use checks the node's GPUs and meets the other ranks."""
        from manyheads.ranks.preflight import check_devices
        from manyheads.ranks.rank import Rank

        check_devices()
        return Rank.join("env://", self.timeout, self.fail)

    @property
    def _has_joined(self) -> bool:
        """Whether this process has met the other ranks. Asking does not make it meet them."""
        return "_member" in vars(self)

    @property
    def _everyone(self) -> "Group":
        return self._member.everyone

    def once(self, action: Callable[[], Result]) -> Result:
        return self._explained(lambda: self._everyone.from_first(action))

    def each(self, action: Callable[[], Result]) -> list[Result]:
        try:
            with explained():
                outcome: Any = action()
        except Failure as failure:
            outcome = failure
        outcomes = self._explained(lambda: self._everyone.gather(outcome))
        failures = [gathered for gathered in outcomes if isinstance(gathered, Failure)]
        if failures:
            raise failures[0]
        return outcomes

    def on_ranks(self, work: "RankWork[Result]", layout: "Layout", preload: Sequence[str] = ()) -> Result:
        return self._explained(lambda: self._member.work(work, layout, self.timeout, preload))

    def wait_for_all(self) -> None:
        if self._has_joined:
            self._explained(lambda: self._everyone.gather(None))

    def finish(self) -> None:
        """Leave the marker that the job is done, wait for the other ranks, and end this process."""
        leave_marker("done")
        self.wait_for_all()
        sys.stdout.flush()
        os._exit(0)  # a crash as Python tears down the process groups' threads would fail a job that is done

    def fail(self, failure: Failure) -> NoReturn:
        from manyheads.training.supervision import leave_fault  # it brings in pydantic, which `--help` does without

        if isinstance(failure, Stopped | UserError):
            leave_marker("stopped" if isinstance(failure, Stopped) else "refused")
        elif isinstance(failure, Diverged):
            leave_marker("diverged")
        if self._is_first_to_report(failure):
            _report(failure)
            leave_fault(failure, self.rank)
        os._exit(failure.exit_code)  # an orderly exit would wait for ranks that may be gone

    def _is_first_to_report(self, failure: Failure) -> bool:
        """Claim this failure's message, and return whether no other rank had claimed it, so that only one says it."""
        if not self._has_joined:
            return True
        try:
            key = hashlib.sha256(str(failure).encode(errors="replace")).hexdigest()
            return self._member.store.add(key, 1) == 1
        except RuntimeError:
            return True

    @staticmethod
    def _explained(action: Callable[[], Result]) -> Result:
        """Return the action's result, and raise any error of it as a `Failure`."""
        from manyheads.ranks.rank import as_failure

        try:
            return action()
        except Exception as error:
            raise as_failure(error) from None


def _report(failure: Failure) -> None:
    """Log a failure on any rank: as information if it is a stop that was asked for, and otherwise as an error."""
    log.setLevel(logging.INFO)
    log.log(logging.INFO if isinstance(failure, Stopped) else logging.ERROR, "%s", failure)
