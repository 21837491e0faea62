"""`metrics.jsonl`: one line a logged step, with the TensorBoard tags as keys."""

import json
import math
from contextlib import suppress
from pathlib import Path

from manyheads.files import write_text

METRICS_FILE = "metrics.jsonl"


def read_metrics(path: Path) -> list[dict]:
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # a kill can cut the last line short
            rows.append(json.loads(line))
    return rows


def append_metrics(path: Path, step: int, metrics: dict[str, float]) -> None:
    row = {tag: value if math.isfinite(value) else None for tag, value in metrics.items()}  # JSON has no NaN
    with path.open("a") as file:
        file.write(json.dumps({"step": step, **row}) + "\n")


def rewind_metrics(path: Path, step: int) -> None:
    """Forget what came after the checkpoint of `step`, since it is about to happen again."""
    write_text(path, "".join(json.dumps(row) + "\n" for row in read_metrics(path) if row["step"] <= step))
