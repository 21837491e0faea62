"""`metrics.jsonl`: one line a logged step, with the TensorBoard tags as keys."""

import json
import math
from contextlib import suppress
from pathlib import Path

from manyheads.files import atomic_file, naming

METRICS_FILE = "metrics.jsonl"


def read_metrics(path: Path) -> list[dict]:
    """Return the logged steps' rows, in order.

    A line that is not a step's is passed over: a kill can cut one short, and anyone can add one.
    """
    return list(filter(None, map(_row, _lines(path))))


def append_metrics(path: Path, step: int, metrics: dict[str, float]) -> None:
    """Add one step's line to the file. A value that is not finite becomes null."""
    row = {tag: value if math.isfinite(value) else None for tag, value in metrics.items()}  # JSON has no NaN
    with naming(path), path.open("a") as file:
        file.write(json.dumps({"step": step, **row}) + "\n")


def rewind_metrics(path: Path, step: int) -> None:
    """Remove the lines of the steps after `step`, since those are about to happen again. Others' lines stay."""

    def stays(line: bytes) -> bool:
        if row := _row(line):
            return bool(step) and row["step"] <= step
        return line.endswith(b"}") or not line.startswith(b'{"step')

    with atomic_file(path) as scratch:
        scratch.write_bytes(b"".join(line + b"\n" for line in _lines(path) if stays(line)))


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.exists() else []


def _row(line: bytes) -> dict | None:
    """Return the numbers and nulls of a step's line by tag, or None if the line is not a step's."""
    with suppress(ValueError, RecursionError):
        row = json.loads(line)
        if isinstance(row, dict) and type(row.get("step")) is int:
            return {tag: value for tag, value in row.items() if isinstance(value, int | float | None)}
    return None
