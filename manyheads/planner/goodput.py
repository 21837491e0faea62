"""An estimate of a run's goodput, the share of its time that goes on steps that it keeps, from a rate of failures."""

import math
from typing import Any

from manyheads.config.train import SNAPSHOT_SHARE
from manyheads.planner.workload import Workload

# Meta's, for Llama 3: 419 unplanned stops in 54 days on 16,384 GPUs.
FAILURES_A_GPU_YEAR = 419 / 54 / 16_384 * 365

_RESTART_SECONDS = 180.0  # to import, connect, build and compile from a warm cache
_FILE_SYSTEM_GB_S = 50.0  # in all
_FILE_SYSTEM_GB_S_A_GPU = 0.25
_SNAPSHOT_GB_S = 1.5  # of one rank: its copy to the host, its checksum and its sending, one after another
_HOST_COPY_GB_S = 10.0
_PASSES_IN_A_RECOVERY = 3  # over the state: it is written, checked and read
_SECONDS_A_YEAR = 365 * 86400


def goodput(workload: Workload, gpus: int, step_seconds: float, failures_a_gpu_year: float) -> dict[str, Any]:
    """Return the estimate with what it is made of, as values for JSON. Each failure is taken to be a hang."""
    train = workload.config.train
    state_gb = (4 * workload.trained_share + workload.optimizer_bytes) * workload.model.parameter_count() / 1e9
    file_system = min(_FILE_SYSTEM_GB_S, gpus * _FILE_SYSTEM_GB_S_A_GPU)
    snapshot_seconds = state_gb / gpus / _SNAPSHOT_GB_S
    every = train.snapshot_every
    if every == "auto":
        every = math.ceil(snapshot_seconds / SNAPSHOT_SHARE / step_seconds)
    checkpoint_every = train.checkpoint_every or train.steps
    saving = state_gb / gpus / _HOST_COPY_GB_S / checkpoint_every + (snapshot_seconds / every if every else 0)
    lost = {
        "noticing": workload.config.parallel.timeout_seconds,
        "restarting": _RESTART_SECONDS,
        "state": _PASSES_IN_A_RECOVERY * state_gb / file_system,
        "steps_again": (min(every or math.inf, checkpoint_every) / 2 + 1) * step_seconds,
    }
    failures_a_second = failures_a_gpu_year * gpus / _SECONDS_A_YEAR
    between_failures = step_seconds / (step_seconds + saving)
    return {
        "share": between_failures / (1 + failures_a_second * sum(lost.values())),
        "failures_a_gpu_year": failures_a_gpu_year,
        "failures_a_day": failures_a_second * 86400,
        "seconds_lost_a_failure": lost,
        "saving_share": 1 - between_failures,
        "file_system_gb_s": file_system,
    }


def describe_goodput(estimate: dict[str, Any]) -> str:
    """Return the estimate and its assumptions as text."""
    lost = estimate["seconds_lost_a_failure"]
    return (
        f"Estimated goodput: {estimate['share']:.1%}, without validation, spare nodes or waits in the queue.\n"
        f"It assumes {estimate['failures_a_day']:.2g} failures a day ({estimate['failures_a_gpu_year']:.2g} a year for "
        f"each GPU), and {estimate['saving_share']:.1%} of the time for saving. Each failure costs\n"
        f"{lost['noticing']:.0f} s to notice a hang, {lost['restarting']:.0f} s to restart, {lost['state']:.0f} s to "
        f"move the state at {estimate['file_system_gb_s']:g} GB/s, and {lost['steps_again']:.0f} s of steps."
    )
