"""A trainer that has lost its lease on the run folder."""

import os
import signal
import threading
from pathlib import Path

from support.harness import (
    Command,
    at_step,
    saved_steps,
    wait_until,
)

from manyheads.errors import Failure
from manyheads.lease import Lease


def test_a_lost_lease_is_seen_at_once_from_any_thread():
    outcomes = []

    def check():
        try:
            outcomes.append(lease.check())
        except Failure as failure:
            outcomes.append(str(failure))

    with Lease(Path("lease")) as lease:
        for _ in range(2):
            (thread := threading.Thread(target=check)).start()
            thread.join()
            Path("lease").unlink(missing_ok=True)
    assert outcomes[0] is None and "lost its lease" in outcomes[1]


def test_a_trainer_that_has_lost_its_lease_neither_publishes_nor_prunes(small):
    def pause(trainer, step):
        if step.number == 10:
            wait_until(lambda: saved_steps(run))
            Path("paused").touch()
            os.kill(os.getpid(), signal.SIGSTOP)

    run = Path("runs/small")
    trainer = Command("train", small, "train.keep_checkpoints=1", "average.last=1", before=at_step(pause))
    wait_until(lambda: Path("paused").exists() and trainer.ranks[0].status() == "stopped")
    (run / ".lease").unlink()
    with Lease(run / ".lease"):
        trainer.signal_all(signal.SIGCONT)
        outcome = trainer.finish()
    assert outcome.code == 1 and "lost its lease" in outcome.err
    assert saved_steps(run) == [5]
