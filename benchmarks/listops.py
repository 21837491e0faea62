"""Each attention's accuracy on ListOps (Nangia and Bowman, 2018) after the same time on one core.

OMP_NUM_THREADS=1 python benchmarks/listops.py WORK_FOLDER

The expressions are generated here, so they are synthetic. Each attention is timed over some steps first, and then
gets as many as fit in `SECONDS`.
"""

import json
import random
import statistics
import subprocess
import sys
from pathlib import Path

from long_inputs import ATTENTIONS

SECONDS = 90
TRAINING = 10000
TEST = 1000
OPERATIONS = {"max": max, "min": min, "median": statistics.median_low, "sum": lambda values: sum(values) % 10}
CONFIG = {
    "extends": "tiny-base",
    "task": "classification",
    "data": {
        "train": [{"path": "listops.tsv", "rows": [1, TRAINING]}],
        "test": {"test": {"path": "listops.tsv", "rows": [TRAINING + 1, TRAINING + TEST]}},
        "vocab_size": 310,
        "max_length": 1024,
        "dir": "data",
    },
    "model": {"encoder_layers": 2, "d_model": 64, "d_ff": 128, "heads": 2, "dropout": 0, "pooling": "first"},
    "optimizer": {"warmup_steps": 20, "schedule": "linear"},
    "train": {"log_every": 10, "checkpoint_every": 0, "label_smoothing": 0},
    "average": {"last": 1},
    "parallel": {"data": 1},
}


def expression(rng: random.Random, depth: int = 4) -> tuple[list[str], int]:
    if not depth or (depth < 4 and rng.random() < 0.6):
        return [str(digit := rng.randrange(10))], digit
    name = rng.choice(list(OPERATIONS))
    parts = [expression(rng, depth - 1) for _ in range(rng.randint(2, 7))]
    return [name, *(word for words, _ in parts for word in words), "end"], OPERATIONS[name]([n for _, n in parts])


def write_expressions(path: Path) -> None:
    rng = random.Random(1)
    rows = list[tuple[list[str], int]]()
    while len(rows) < TRAINING + TEST:
        rows += [row for row in [expression(rng)] if 100 <= len(row[0]) < 1000]
    path.write_text("".join(f"{' '.join(words)}\t{value}\n" for words, value in rows))
    print(f"{statistics.fmean(len(words) for words, _ in rows):.0f} words on average")
    for title, known in {"The commonest value": 0, "The commonest for the outermost operation": 1}.items():
        starts = {tuple(words[:known]) for words, _ in rows}
        guess = {s: statistics.mode(n for words, n in rows[:TRAINING] if tuple(words[:known]) == s) for s in starts}
        print(f"{title}: {100 * statistics.fmean(guess[tuple(w[:known])] == n for w, n in rows[TRAINING:]):.1f}")


def seconds_a_step(run: Path) -> list[float]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row["train/tokens"] / row["speed/tokens_per_second"] for row in rows if "train/tokens" in row]


def main(work: Path) -> None:
    def command(name: str, *settings: str) -> None:
        arguments = [sys.executable, "-m", "manyheads", name, "listops.yaml", *settings]
        subprocess.run(arguments, cwd=work, stdout=sys.stderr, check=True)

    work.mkdir(parents=True, exist_ok=True)
    write_expressions(work / "listops.tsv")
    (work / "listops.yaml").write_text(json.dumps(CONFIG))
    for name, own in ATTENTIONS.items():
        command("train", *own, f"run_dir={name}-timed", "train.steps=50")
        steps = round(SECONDS / statistics.fmean(seconds_a_step(work / f"{name}-timed")[1:]))
        command("run", *own, f"run_dir={name}", f"train.steps={steps}")
        scores = json.loads((work / name / "scores.json").read_text())["test"]
        took = steps * statistics.fmean(seconds_a_step(work / name))
        print(f"{name}: accuracy {scores['accuracy']:.1f} after {steps} steps, in {took:.0f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
