"""The processes that run a command: this one with ranks that it starts, or the ranks that torchrun started."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from manyheads.errors import TIMEOUT_SECONDS, Failure, Stopped, UserError, explained
from manyheads.training.stopping import leave_marker
from manyheads.workers import Workers

if TYPE_CHECKING:  # these import torch, which a command may never need
    from manyheads.parallel.group import Group
    from manyheads.ranks.layout import Layout
    from manyheads.ranks.rank import Rank, RankWork

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def current_job() -> "LocalJob":
    return (
        TorchrunJob() if all(name in os.environ for name in ("RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")) else LocalJob()
    )


class LocalJob(Workers):
    ranks: int | None = None  # any count can be started
    timeout = TIMEOUT_SECONDS

    def on_ranks(self, work: "RankWork[Result]", layout: "Layout", preload: Sequence[str] = ()) -> Result:
        """Run `work` on every rank of the layout."""
        from manyheads.ranks.local_ranks import start_local_ranks

        return start_local_ranks(work, layout, self.timeout, preload)

    def wait_for_all(self) -> None:
        """No rank leaves while another may talk to it."""

    def finish(self) -> None:
        """The command has done its work."""

    def fail(self, failure: Failure) -> NoReturn:
        _report(failure)
        sys.exit(failure.exit_code)


class TorchrunJob(LocalJob):
    def __init__(self) -> None:
        self.rank = int(os.environ["RANK"])
        self.ranks = self.count = int(os.environ["WORLD_SIZE"])

    @cached_property
    def _member(self) -> "Rank":
        from manyheads.ranks.preflight import check_devices
        from manyheads.ranks.rank import Rank

        check_devices()
        return Rank.join("env://", self.timeout, self.fail)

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
        if failure_of_any := next((each for each in outcomes if isinstance(each, Failure)), None):
            raise failure_of_any
        return outcomes

    def on_ranks(self, work: "RankWork[Result]", layout: "Layout", preload: Sequence[str] = ()) -> Result:
        return self._explained(lambda: self._member.work(work, layout, self.timeout))

    def wait_for_all(self) -> None:
        if "_member" in vars(self):
            self._explained(lambda: self._everyone.gather(None))

    def finish(self) -> None:
        leave_marker("done")
        self.wait_for_all()
        sys.stdout.flush()
        os._exit(0)  # a crash as Python tears down the process groups' threads would fail a job that is done

    def fail(self, failure: Failure) -> NoReturn:
        if isinstance(failure, Stopped | UserError):
            leave_marker("stopped" if isinstance(failure, Stopped) else "refused")
        try:  # when several ranks have the same to say, one says it
            is_first = (
                "_member" not in vars(self)
                or self._member.store.add(hashlib.sha256(str(failure).encode(errors="replace")).hexdigest(), 1) == 1
            )
        except RuntimeError:
            is_first = True
        if is_first:
            _report(failure)
        os._exit(failure.exit_code)  # an orderly exit would wait for ranks that may be gone

    @staticmethod
    def _explained(action: Callable[[], Result]) -> Result:
        from manyheads.ranks.rank import as_failure

        try:
            return action()
        except Exception as error:
            raise as_failure(error) from None


def _report(failure: Failure) -> None:
    log.setLevel(logging.INFO)
    log.log(logging.INFO if isinstance(failure, Stopped) else logging.ERROR, "%s", failure)
