"""`manyheads status`: from the run folder's files, and from the queue while SLURM remembers the jobs."""

import math
import re
import statistics
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from shutil import which
from typing import Any

from tabulate import tabulate

from manyheads.checkpoint.damage import damage_of
from manyheads.checkpoint.goodput import CAUSES, time_spent
from manyheads.checkpoint.launches import Launch, allocations_of, launches_of
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.retention import saved_progress
from manyheads.checkpoint.run_folder import WITHOUT_WATCHERS, RunFolder
from manyheads.checkpoint.scores_file import ScoresFile
from manyheads.errors import UserError
from manyheads.launcher.slurm.chain import Chain
from manyheads.lease import is_held
from manyheads.metrics.base import title_of
from manyheads.training.metrics_file import METRICS_FILE, read_metrics

_ATTEMPT_HEADING = "\n=== attempt "  # as the template writes it
_OUR_ERROR = r"(?m)^error: (.*)"
_SLURMS_ERROR = r"(?m)^(?:srun|slurmstepd)\S*: error: (?!.*CANCELLED AT \S+ (?:DUE TO JOB REQUEUE )?\*)(.*)"
_RECENT_ROWS = 20
_LIVE = ("training", "stalled")


def statuses(folder: Path) -> list[dict[str, Any]]:
    """Return the status of a run, or that of each run of a sweep or of another folder, as values for JSON."""
    chain = Chain.of(folder)
    if chain and chain.members:
        return [_status(folder / member) for member in chain.members]
    is_a_run = RunFolder(folder).config_file.exists()
    inner = (
        [] if is_a_run else [path for path in sorted(folder.glob("*/")) if RunFolder(path).is_ours or Chain.of(path)]
    )
    return [status for path in inner for status in statuses(path)] or [_status(folder)]


def _status(folder: Path) -> dict[str, Any]:
    """Return one run's state, jobs, progress, scores and last error, as values for JSON."""
    run = RunFolder(folder)
    chain = Chain.of(folder)
    config = run.read_config(WITHOUT_WATCHERS)
    train = config.train
    chief = next(iter(config.scores))
    rows = read_metrics(run / METRICS_FILE)
    saved = saved_progress(run)
    latest = {tag: value for row in rows for tag, value in row.items()}
    step = max([latest.get("step", 0), *saved])
    is_trained = bool(saved) and saved[max(saved)].is_finished(config)
    jobs = _jobs(chain) if chain else {}
    scores = _scores(run, step)
    damage = _damage(run, is_trained)
    divergence = saved[max(saved)].divergence if is_trained else None
    if damage:
        result = "damaged"
    elif not is_trained:
        result = None
    elif divergence:
        result = "diverged"
    else:
        result = "finished" if scores else "trained"
    launches = launches_of(folder)
    state = _state(jobs, result, _own_state(run, launches, config.parallel.timeout_seconds))
    spent = time_spent(launches, allocations_of(folder), run.last_step() if state == "dead" else math.inf)
    seconds_left = None if is_trained else _seconds_left(rows, train.steps - step)
    return {
        "run": str(folder),
        "state": state,
        "jobs": jobs,
        "step": step,
        "steps": train.steps,
        "checkpoint": max(saved, default=None),
        "loss": latest.get("train/loss"),
        "score": chief,
        f"valid_{chief}": latest.get(f"valid/{chief}"),
        f"test_{chief}": {name: [entry[chief], entry["signature"]] for name, entry in scores.items() if chief in entry},
        "tokens_per_second": latest.get("speed/tokens_per_second"),
        "seconds_left": seconds_left,
        "ends_at": _time_in(seconds_left) if seconds_left and state == "training" else None,
        "goodput": spent.shares["steps"] if spent.total else None,
        "seconds_spent": spent.seconds,
        "gpu_hours": spent.gpu_hours,
        "recoveries": sum(bool(launch.recovery) for launch in launches),
        "restarts": max(_log(folder, chain, "train").count(_ATTEMPT_HEADING) - 1, 0) if chain else 0,
        "problem": damage or divergence,
        "last_error": _last_error(folder, chain),
    }


def _scores(run: RunFolder, step: int) -> dict[str, dict]:
    """Return the stored scores of the run's model by test set, or none if the model is older than this step."""
    with suppress(UserError):
        model = ModelFolder.find(run.path)
        if model.card.trained_to >= step:
            return ScoresFile.of(run.path).scores_of(model)
    return {}


def _damage(run: RunFolder, is_trained: bool) -> str | None:
    """Return what is damaged in the newest checkpoint, or else in the averaged model, or None if both are sound."""
    steps = run.steps()
    if steps:
        damage = damage_of(run.checkpoint(steps[-1]), to_resume=not is_trained)
        if damage:
            return damage
    return damage_of(run / "model") if (run / "model").exists() else None


def _jobs(chain: Chain) -> dict[str, dict[str, Any]]:
    """Return each stage's job id and state. One that SLURM has forgotten is ENDED; with no `squeue`, it is UNKNOWN."""
    can_ask = which("squeue")
    jobs = {
        stage: {"id": job, "state": "ENDED" if can_ask else "UNKNOWN", "active": False}
        for stage, job in chain.jobs.items()
    }
    if not can_ask:
        return jobs
    for stage, _, job in chain.queued():
        jobs[stage] |= {"state": job.state, "active": job.is_active, "reason": job.reason, "time_left": job.time_left}
    return jobs


def _state(jobs: dict[str, dict[str, Any]], result: str | None, own_state: str) -> str:
    """Return a few words on what the run is doing: by its first active job, or else by its `result` if it has one.

    `own_state` is what its folder shows.
    """
    for stage, job in jobs.items():
        if job["active"]:
            doing = {
                "translate": "translating or scoring its corpora",
                "prepare": "preparing",
                "train": "stalled" if own_state == "stalled" else "training",
                "evaluate": "evaluating",
            }[stage]
            return "queued" if job["state"] == "PENDING" else doing
    if result and own_state not in _LIVE:
        return result
    if own_state not in _LIVE and any(job["state"] == "UNKNOWN" for job in jobs.values()):
        return "unknown: there is no squeue here"
    return own_state


def _own_state(run: RunFolder, launches: list[Launch], timeout: float) -> str:
    """Return whether a run is training, has stalled, was stopped in good order, or is dead."""
    if is_held(run / ".lease"):
        idle = launches[-1].seconds.get("faults", 0) if launches and not launches[-1].has_ended else 0
        return "stalled" if idle > timeout / 2 else "training"
    has_died = not launches[-1].has_ended if launches else (run / ".lease").exists()
    return "dead" if has_died else "stopped"


def _time_in(seconds: float) -> str:
    """Return the local time after this many seconds, in ISO's form."""
    return (datetime.now().astimezone() + timedelta(seconds=seconds)).isoformat(" ", "minutes")


def _seconds_left(rows: list[dict], steps: int) -> int | None:
    """Estimate the seconds that this many steps will take, by the latest timed rows of metrics if there are any."""
    timed = [row for row in rows if row.get("speed/tokens_per_second") and row.get("train/tokens")][-_RECENT_ROWS:]
    if not timed:
        return None
    return round(steps * statistics.mean(row["train/tokens"] / row["speed/tokens_per_second"] for row in timed))


def _read(path: Path) -> str:
    """Return a file's text after a line break, so that its first line is like the others. A missing file is empty."""
    return "\n" + path.read_text(errors="replace") if path.exists() else ""


def _log(folder: Path, chain: Chain, stage: str) -> str:
    """Return the text of the log of a stage's job."""
    return _read(folder / chain.logs / f"{stage}-{chain.jobs.get(stage)}.out")


def _last_error(folder: Path, chain: Chain | None) -> str | None:
    """Return the error in the run's logs that best explains its latest failure, if there is one.

    Of SLURM's last attempt that had one, it is the first error: those after it are mostly its echoes. For a run that
    was never submitted, it is the last error of the training log.
    """
    if chain is None:
        logged = re.findall(r"(?m)^\S+ \S+ ERROR (.*)", _read(folder / "logs" / "train.log"))
        return logged[-1] if logged else None
    for stage in reversed(chain.jobs):
        for attempt in reversed(_log(folder, chain, stage).split(_ATTEMPT_HEADING)):
            # After a stop that was asked for, srun's complaints mean nothing.
            slurm_errors = [] if "\nSaved step" in attempt else re.findall(_SLURMS_ERROR, attempt)
            errors = re.findall(_OUR_ERROR, attempt) or slurm_errors
            if errors:
                causes = [error for error in errors if not re.search("Connection (closed|reset)", error)]
                return (causes or errors)[0]
    return None


def describe(status: dict[str, Any]) -> str:
    """Return one run's status as a text table, without the lines that have nothing to say."""

    def shown(key: str, form: str) -> str | None:
        return None if status[key] is None else form.format(status[key])

    chief = status["score"]
    title = title_of(chief)
    lines = {"run": status["run"], "state": status["state"]}
    for stage, job in status["jobs"].items():
        detail = {"PENDING": " ({reason})", "RUNNING": ", {time_left} to its limit"}.get(job["state"], "")
        lines[f"{stage} job"] = ("{id} {state}" + detail).format(**job)
    lines |= {
        "step": f"{status['step']:,} of {status['steps']:,}" + (shown("checkpoint", ", saved at {:,}") or ""),
        "loss": shown("loss", "{:.3f}"),
        f"valid {title}": shown(f"valid_{chief}", "{:.2f}"),
        **{f"{title} on {name}": "{:.2f}  {}".format(*score) for name, score in status[f"test_{chief}"].items()},
        "speed": shown("tokens_per_second", "{:,.0f} tokens/s"),
        "time left": status["seconds_left"] and f"about {timedelta(seconds=status['seconds_left'])} of training",
        "ends at": status["ends_at"],
        "goodput": shown("goodput", "{:.1%}"),
        "the rest": _rest_of_the_time(status["seconds_spent"]),
        "GPU-hours": status["gpu_hours"] and f"{status['gpu_hours']:,.1f}",
        "restarts": str(status["restarts"]),
        "recoveries": status["recoveries"] and str(status["recoveries"]),
        "problem": status["problem"],
        "last error": status["last_error"],
    }
    return tabulate([(label, text) for label, text in lines.items() if text], tablefmt="plain", disable_numparse=True)


def _rest_of_the_time(seconds: dict[str, float]) -> str:
    """Return the shares of the time that did not go on steps which were kept, the largest first."""
    shares = {cause: spent / (sum(seconds.values()) or 1) for cause, spent in seconds.items() if cause != "steps"}
    largest_first = sorted(shares, key=shares.__getitem__, reverse=True)
    return ", ".join(f"{CAUSES[cause]} {shares[cause]:.1%}" for cause in largest_first if shares[cause] >= 0.0005)


def describe_several(statuses: list[dict[str, Any]]) -> str:
    """Return a table with a row for each run, and then the trouble of each that is not doing well."""

    def cell(value: Any, form: str) -> str:
        return "" if value is None else form.format(value)

    rows = [
        [
            status["run"],
            status["state"],
            f"{status['step']:,} of {status['steps']:,}",
            cell(status["loss"], "{:.3f}"),
            cell(status[f"valid_{status['score']}"], title_of(status["score"]) + " {:.2f}"),
            cell(next((score for score, _ in status[f"test_{status['score']}"].values()), None), "{:.2f}"),
            cell(status["goodput"], "{:.1%}"),
            cell(status["gpu_hours"] or None, "{:,.1f}"),
            cell(status["ends_at"], "{}"),
        ]
        for status in statuses
    ]
    titles = ["run", "state", "step", "loss", "valid", "test", "goodput", "GPU-hours", "ends at"]
    troubles = [
        f"{status['run']}: {trouble}"
        for status in statuses
        if (trouble := status["problem"] or status["last_error"]) and status["state"] not in ("training", "finished")
    ]
    return "\n".join([tabulate(rows, titles, "plain", disable_numparse=True), *troubles])
