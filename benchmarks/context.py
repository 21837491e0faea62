"""A Japanese-English model tuned with context and without, for the same time, with two seeds.

python benchmarks/context.py KYOTO_FOLDER WORK_FOLDER [SEED]...

The folder has train.tsv.xz and valid.tsv.xz, with the columns document, ja and en. Each run takes one core.
"""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

from manyheads.backends.choice import choose_backend
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.decode import DecodeConfig
from manyheads.data.context import earlier_of
from manyheads.data.manifest import VALID_FILE, HeldOut
from manyheads.parallel.grid import Grid
from manyheads.tasks.trained import load_trained

ARMS = {
    "without": ["train.steps=2650"],
    "with": ["train.steps=2000", "train.batch_tokens=3000", "data.context=64", "data.context_sides=target"],
}


def write_config(kyoto: Path, work: Path) -> Path:
    """The `multi30k` recipe without dropout or R-Drop."""
    train, valid = (
        {"path": str(kyoto / f"{name}.tsv.xz"), "document_column": "document"} for name in ("train", "valid")
    )
    data = {"source_lang": "ja", "target_lang": "en", "vocab_size": 8000, "max_length": 128}
    config = {
        "extends": "multi30k",
        "model": {"dropout": 0},
        "train": {"steps": 7000, "loss": "cross_entropy", "validate_every": 0, "micro_batch_tokens": 8192},
        "data": data | {"train": [train], "valid": valid, "test": None},
        "decode": {"beam": 4, "length_penalty": 1.0},
        "average": {"last": 1},
        "score": {"tokenised": None},
        "parallel": {"data": 1},
    }
    path = work / "kyoto.yaml"
    path.write_text(json.dumps(config))
    return path


def cpu_minutes(*arguments: object) -> float:
    """Run a command of manyheads on one thread, and return the minutes of CPU time that it took."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "manyheads", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / 60


def losses(run: Path, data: Path) -> dict[str, float]:
    """The validation loss with each sentence's own context, with that of one in another document, and with none."""
    task, model = load_trained([ModelFolder.find(run)], Grid(choose_backend()), "fp32")
    valid = HeldOut.read(data / VALID_FILE)
    own = earlier_of(model.context, valid.sources, valid.references[0], valid.documents)
    places = [place for place, earlier in enumerate(own) if earlier]
    others = dict(zip(places, places[len(places) // 2 :] + places[: len(places) // 2], strict=True))
    assert all(valid.documents[place] != valid.documents[other] for place, other in others.items())
    contexts = {"own": own, "another": [own[others.get(place, place)] for place in range(len(own))], "none": []}
    examples = task.for_scoring(valid.rows)
    found = {}
    for name, earlier in contexts.items() if places else [("none", [])]:
        given = model.context.added_to(examples, earlier, task.tokenizer)
        found[name] = -float(model.label_log_probabilities(given, DecodeConfig()).mean())
    return found


def main(kyoto: Path, work: Path, seeds: list[str]) -> None:
    work.mkdir(exist_ok=True)
    config = write_config(kyoto, work)
    if not (work / "start").exists():
        cpu_minutes("train", config, f"run_dir={work / 'start'}")
    for seed in seeds:
        for arm, overrides in ARMS.items():
            run = work / f"{arm}-{seed}"
            settings = [f"train.init_from={work / 'start'}", "optimizer.lr=0.003", "optimizer.warmup_steps=30"]
            settings += [
                f"run_dir={run}",
                f"data.dir={work / arm}",
                f"seed={seed}",
                "train.checkpoint_every=0",
                *overrides,
            ]
            cpu_minutes("prepare", config, *settings)
            minutes = cpu_minutes("train", config, *settings)
            cpu_minutes("evaluate", run)
            scores = json.loads((run / "scores.json").read_text())["valid"]
            figures = [f"loss with {name} context {loss:.4f}" for name, loss in losses(run, work / arm).items()]
            figures += [f"{name} {scores[name]:.2f}" for name in ("bleu", "chrf", "document_bleu")]
            print(f"Seed {seed}, {arm} context, {minutes:.1f} minutes: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), sys.argv[3:] or ["1", "2"])
