"""Every attention side by side: time and memory by length, accuracy at equal time, and reversible layers' memory.

python benchmarks/attentions.py WORK_FOLDER [lengths] [depths] [listops]

Time and memory are as in long_inputs.py. ListOps (Nangia and Bowman, 2018) is generated here, so it is synthetic.
"""

import json
import random
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from long_inputs import in_a_process
from tabulate import tabulate

LENGTHS, SECONDS = [1024, 2048, 4096, 8192, 16384, 32768], 60
ATTENTIONS = {
    "Full": [],
    "Window": ["model.window=64"],
    "Linformer": ["model.attention=linformer"],
    "Performer": ["model.attention=performer"],
    "Reformer": ["model.attention=reformer"],
}
OPERATIONS = {"max": max, "min": min, "median": statistics.median_low, "sum": lambda values: sum(values) % 10}


def lengths(_: Path) -> None:
    rows = [[name, *(in_a_process(["task=tagging", *own], n) for n in LENGTHS)] for name, own in ATTENTIONS.items()]
    print(tabulate(rows, ["Tokens", *(f"{length:,}" for length in LENGTHS)], "github"))


def depths(_: Path) -> None:
    for reversible in (False, True):
        settings = ["task=tagging", "model.attention=reformer", f"model.reversible={reversible}"]
        found = [in_a_process([*settings, f"model.encoder_layers={layers}"], 8192) for layers in (4, 16)]
        print(f"reversible={reversible}: 4 layers take {found[0]}, and 16 take {found[1]}")


def expression(rng: random.Random, depth: int) -> tuple[list[str], int]:
    if not depth or (depth < 4 and rng.random() < 0.6):
        return [str(digit := rng.randrange(10))], digit
    name, parts = rng.choice(list(OPERATIONS)), [expression(rng, depth - 1) for _ in range(rng.randint(2, 7))]
    return [name, *(word for words, _ in parts for word in words), "end"], OPERATIONS[name]([n for _, n in parts])


def listops(work: Path) -> None:
    """Each is timed over some steps first, and then gets as many as fit in `SECONDS`."""
    rng, rows = random.Random(1), list[str]()
    while len(rows) < 11000:
        words, value = expression(rng, 4)
        rows += [f"{' '.join(words)}\t{value}\n"] * (100 <= len(words) < 500)
    work.mkdir(parents=True, exist_ok=True)
    (work / "listops.tsv").write_text("".join(rows))
    labels = [row[-2] for row in rows[-1000:]]
    print(f"The commonest label: {100 * labels.count(statistics.mode(labels)) / len(labels):.1f}")
    data = {"train": [{"path": "listops.tsv", "rows": [1, 10000]}], "vocab_size": 310, "max_length": 512, "dir": "data"}
    data["test"] = {"test": {"path": "listops.tsv", "rows": [10001, 11000]}}
    config = {
        "extends": "tiny",
        "task": "classification",
        "data": data,
        "average": {"last": 1},
        "parallel": {"data": 1},
    }
    config["model"] = {"encoder_layers": 2, "d_model": 64, "d_ff": 128, "heads": 2, "dropout": 0, "max_positions": 512}
    config["optimizer"] = {"warmup_steps": 20, "schedule": "linear"}
    (work / "listops.yaml").write_text(json.dumps(config | {"train": {"log_every": 10, "checkpoint_every": 0}}))
    for name, own in ATTENTIONS.items():
        command = [sys.executable, "-m", "manyheads", "run", "listops.yaml", *own]
        subprocess.run([*command, f"run_dir={name}-timed", "train.steps=20", "data.test=null"], cwd=work, check=True)
        last = json.loads((work / f"{name}-timed/metrics.jsonl").read_text().splitlines()[-1])
        steps = round(SECONDS * last["speed/tokens_per_second"] / last["train/tokens"])
        subprocess.run([*command, f"run_dir={name}", f"train.steps={steps}"], cwd=work, check=True)
        scores = json.loads((work / name / "scores.json").read_text())["test"]
        print(f"{name}: accuracy {scores['accuracy']:.1f} in {steps} steps")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in [each for each in (lengths, depths, listops) if each.__name__ in sys.argv[2:] or not sys.argv[2:]]:
        case(Path(sys.argv[1]).absolute())
