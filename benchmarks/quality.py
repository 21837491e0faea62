"""The time to a validation score, for a recipe and its variants. No test set is scored.

python benchmarks/quality.py multi30k "" "optimizer.name=adamw" --steps 1200 2400 --target 41.5
python benchmarks/quality.py kyoto "" "data.vocab_size=4000" --kyoto FOLDER --steps 1000 2000 4000 --bits 1.3

A variant is some overrides in one argument. The rate decays towards a run's last step, so each count of steps is a run
of its own; they stop at the first that reaches the target. The time is that of the training ranks, with their start-up
and without validation. The loss is also given in bits for a byte of the references, which compares across vocabularies.
"""

import argparse
import math
import shlex
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

from manyheads.checkpoint.launches import launches_of
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.scores_file import ScoresFile
from manyheads.data.manifest import VALID_FILE, HeldOut
from manyheads.tasks.trained import trained_task


class Result(NamedTuple):
    """What one run took and gave. BLEU is the averaged model's, and the loss is the last validation's."""

    steps: int
    minutes: float
    bleu: float
    loss: float
    bits: float

    def __str__(self) -> str:
        return f"{self.steps} | {self.minutes:.2f} | {self.bleu:.2f} | {self.loss:.3f} | {self.bits:.4f}"


def kyoto_files(folder: Path) -> list[str]:
    """Return the overrides that name the Kyoto corpus's files."""
    return [f"data.train.0.path={folder / 'train.tsv.xz'}", f"data.valid.path={folder / 'valid.tsv.xz'}"]


def tokens_a_byte(run: RunFolder) -> float:
    """Return the validation references' tokens, with their end tokens, for each of their bytes."""
    held_out = HeldOut.read(run.read_config().data_dir / VALID_FILE)
    examples = trained_task([ModelFolder.find(run.path)]).held_out_examples(held_out)
    return len(examples.labels) / sum(len(text.encode()) for text in held_out.references[0])


def result_of(run: RunFolder) -> Result:
    steps = run.steps()[-1]
    seconds = sum(
        spent for launch in launches_of(run.path) for cause, spent in launch.seconds.items() if cause != "validation"
    )
    loss = Progress.of(run.checkpoint(steps)).validations[-1].loss
    bleu = ScoresFile.of(run.path).entries()["valid"]["bleu"]
    return Result(steps, seconds / 60, bleu, loss, loss / math.log(2) * tokens_a_byte(run))


def measure(recipe: str, overrides: list[str], run: RunFolder) -> Result:
    command = [sys.executable, "-m", "manyheads", "run", recipe, *overrides, f"run_dir={run.path}", "data.test=null"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return result_of(run)


def minutes_to(bits: float, shorter: Result, longer: Result) -> float:
    """Return the minutes to a loss that lies between two runs'. It falls about evenly with the time's logarithm."""
    share = (shorter.bits - bits) / (shorter.bits - longer.bits)
    return shorter.minutes * (longer.minutes / shorter.minutes) ** share


def climb(options: argparse.Namespace, variant: str, seed: int, folder: Path) -> None:
    """Train a variant for each count of steps in turn, until it reaches a target."""
    files = kyoto_files(options.kyoto) if options.kyoto else []
    data = tempfile.mkdtemp(dir=folder)
    shorter = None
    for steps in options.steps:
        length = [f"train.steps={steps}"] if steps else []
        overrides = [*files, *length, f"seed={seed}", f"data.dir={data}", *shlex.split(variant)]
        result = measure(options.recipe, overrides, RunFolder(Path(tempfile.mkdtemp(dir=folder))))
        print(f"| {variant} | {seed} | {result} |", flush=True)
        if result.bits <= options.bits and shorter:
            minutes = minutes_to(options.bits, shorter, result)
            print(f"| {variant}, interpolated | {seed} | | {minutes:.2f} | | | {options.bits:.4f} |", flush=True)
        if result.bleu >= options.target or result.bits <= options.bits:
            return
        shorter = result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("variants", nargs="*", default=[""])
    parser.add_argument("--kyoto", type=Path, help="the folder with that corpus's train.tsv.xz and valid.tsv.xz")
    parser.add_argument("--steps", type=int, nargs="+", default=[None], help="by default, the recipe's")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--target", type=float, default=100, help="validation BLEU")
    parser.add_argument("--bits", type=float, default=0, help="a target for the validation loss, in bits for a byte")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    options = parser.parse_args()
    print("| Variant | Seed | Steps | Minutes | BLEU | Loss | Bits for a byte |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for variant, seed in product(options.variants, options.seeds):
            climb(options, variant, seed, options.keep or Path(scratch))


if __name__ == "__main__":
    main()
