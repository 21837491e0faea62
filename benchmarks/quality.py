"""The time to a validation score, for a recipe and its variants. No test set is scored.

python benchmarks/quality.py multi30k "" "optimizer.name=muon" --steps 1200 2400 --target 41.5
A variant is some overrides in one argument. The rate decays towards a run's last step, so each count of steps is a run
of its own; they stop at the first that reaches the target. The time is that of training and averaging, with start-up.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.scores_file import ScoresFile


def command(*arguments: object) -> float:
    """Its minutes."""
    start = time.monotonic()
    done = subprocess.run([sys.executable, "-m", "manyheads", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return (time.monotonic() - start) / 60


def measure(recipe: str, overrides: list[str], run: RunFolder) -> tuple[float, float, float]:
    """Minutes, the averaged model's BLEU as the recipe decodes, and the last validation loss."""
    settings = [*overrides, f"run_dir={run.path}"]
    command("prepare", recipe, *settings)
    minutes = command("train", recipe, *settings) + command("average", run.path)
    command("evaluate", run.path, "data.test=null")
    return (
        minutes,
        ScoresFile.of(run.path).entries()["valid"]["bleu"],
        Progress.of(run.checkpoint(run.steps()[-1])).validations[-1].loss,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("variants", nargs="*", default=[""])
    parser.add_argument("--steps", type=int, nargs="+", default=[None], help="by default, the recipe's")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--target", type=float, default=100, help="validation BLEU")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    options = parser.parse_args()
    print("| Variant | Seed | Steps | Minutes | BLEU | Loss |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for variant, seed in product(options.variants, options.seeds):
            for steps in options.steps:
                overrides = [*([f"train.steps={steps}"] if steps else []), f"seed={seed}", *shlex.split(variant)]
                run = RunFolder(Path(tempfile.mkdtemp(dir=options.keep or scratch)))
                minutes, bleu, loss = measure(options.recipe, overrides, run)
                print(
                    f"| {variant} | {seed} | {run.steps()[-1]} | {minutes:.1f} | {bleu:.2f} | {loss:.3f} |", flush=True
                )
                if bleu >= options.target:
                    break


if __name__ == "__main__":
    main()
