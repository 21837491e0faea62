"""Instruction tuning, DPO and GRPO of SmolLM2-135M against TRL: the losses, rows a second and peak memory.

python benchmarks/language_models.py SOURCES TARGETS WORK_FOLDER [LOSS]...

Both train every weight with AdamW, on the same rows in steps of the same size, and leave the first step untimed. DPO's
time includes each row's pass through the reference model. TRL is tried in fp32; with autocast, which like manyheads
keeps fp32 weights and moments; and with everything in bf16, which does not. The fastest is tried with other passes too.
"""

import json
import resource
import subprocess
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path

from peer_runner import run_peer

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.progress import Routes
from manyheads.checkpoint.run_config import load_run_config
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.text import read_lines
from manyheads.data.manifest import Manifest
from manyheads.parallel.grid import Grid
from manyheads.ranks.job import LocalJob
from manyheads.ranks.layout import Layout, cpu_model_bytes
from manyheads.ranks.machine import reuse_freed_memory
from manyheads.tasks.trained import load_trained
from manyheads.training.trainer import Trainer
from manyheads.training.trial import make_ready

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_A_STEP = {"cross_entropy": 32, "dpo": 16, "grpo": 4}  # so 32 sequences for each
STEPS = 3
MOST_TOKENS = 32  # in a sample
RATE = 1e-5


def rows_for(loss: str, sources: list[str], targets: list[str], count: int) -> list[dict]:
    """Rows as TRL's data sets have them. A rejected text is another row's target."""
    rows = []
    for source, target, other in zip(sources[:count], targets, targets[count:], strict=False):
        prompt = f"Translate from English to German:\n{source}\n"
        if loss == "grpo":
            messages = {"prompt": ("user", prompt.strip()), "completion": ("assistant", target)}
            rows.append({key: [{"role": role, "content": text}] for key, (role, text) in messages.items()})
        else:
            rows.append(
                {"prompt": prompt}
                | ({"chosen": target, "rejected": other} if loss == "dpo" else {"completion": target})
            )
    return rows


def prepared(work: Path, name: str, loss: str, rows: list[dict], precision: str, steps_an_epoch: int) -> list[str]:
    """Write the rows and prepare them, and return the overrides of a run with that many steps in an epoch."""
    path = work / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"task": "instruction", "run_dir": work / name, "data.train.0.path": path, "parallel.data": 1}
    settings |= {"train.init_from": work / "start", "train.loss": loss, "train.precision": precision}
    settings |= {"data.chat": loss == "grpo", "decode.max_tokens": MOST_TOKENS, "train.log_every": 1000}
    settings |= {"optimizer.lr": RATE, "optimizer.warmup_steps": 1, "optimizer.schedule": "constant"}
    overrides = [f"{key}={value}" for key, value in (settings | {"optimizer.weight_decay": 0}).items()]
    subprocess.run(
        [sys.executable, "-m", "manyheads", "prepare", "fine-tune", *overrides], check=True, capture_output=True
    )
    manifest = Manifest.of(work / name / "data")
    return [*overrides, f"train.batch_tokens={max(manifest.source_tokens, manifest.target_tokens) // steps_an_epoch}"]


def training(config: Config, grid: Grid) -> dict:
    reuse_freed_memory(cpu_model_bytes(config))
    trainer = Trainer(config, grid)
    make_ready(trainer, Routes(), trainer.start_afresh)
    losses = []
    ends = []
    for step in islice(trainer.steps(0, 0), STEPS):
        losses.append(trainer.update(step).loss.item())
        ends.append((time.perf_counter(), step.next_position))
    speed = (ends[-1][1] - ends[0][1]) / (ends[-1][0] - ends[0][0])
    return {"speed": speed, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, "losses": losses}


def reference_seconds(config: Config, grid: Grid) -> float:
    """Time a row's pass through the reference model, as `prepare` makes it."""
    data = config.resolved_data
    task, model = load_trained([ModelFolder.find(data.reference)], grid, config.train.precision, data)
    rows = list(training_corpora(data)[0].rows())
    start = time.perf_counter()
    task.log_probabilities(model, [(source, text) for source, *texts in rows for text in texts], config.decode)
    return (time.perf_counter() - start) / len(rows)


def with_ours(overrides: list[str]) -> dict:
    config = load_run_config("fine-tune", overrides)
    result = LocalJob().on_ranks(partial(training, config), Layout())
    if config.resolved_data.reference:
        result["speed"] = 1 / (1 / result["speed"] + LocalJob().on_ranks(partial(reference_seconds, config), Layout()))
    return result


def with_trl(work: Path, name: str, loss: str, batch: int, precision: str, passes: int) -> dict:
    job = {"model": NAME, "rows": str(work / f"{name}.jsonl"), "loss": loss, "batch": batch, "steps": STEPS}
    job |= {"precision": precision, "passes": passes, "lr": RATE, "most_tokens": MOST_TOKENS}
    return run_peer("trl", "trl_train.py", job)


def shown(name: str, result: dict) -> float:
    print(f"{name}: {result['speed']:.2f} rows/s, {result['memory']:,.0f} MiB", flush=True)
    return result["speed"]


def main(sources: Path, targets: Path, work: Path, losses: list[str]) -> None:
    texts = [list(islice(read_lines(Input(path), None), 1000)) for path in (sources, targets)]
    if not (work / "start").exists():
        subprocess.run([sys.executable, "-m", "manyheads", "import", NAME, "--output", work / "start"], check=True)
    for loss in losses or ROWS_A_STEP:
        if loss != "grpo":  # whose samples would differ
            ours = with_ours(prepared(work, f"{loss}-four", loss, rows_for(loss, *texts, 4), "fp32", 1))["losses"]
            theirs = with_trl(work, f"{loss}-four", loss, 4, "fp32", 1)["losses"]
            print(
                f"{loss}, losses on four rows in fp32:",
                *(f"{a:.5f} (TRL {b:.5f})" for a, b in zip(ours, theirs, strict=True)),
            )
        batch = ROWS_A_STEP[loss]
        overrides = prepared(work, loss, loss, rows_for(loss, *texts, STEPS * batch), "auto", STEPS)
        for tokens in (512, 1024):
            shown(
                f"{loss}, manyheads, passes of {tokens}", with_ours([*overrides, f"train.micro_batch_tokens={tokens}"])
            )
        speeds = {
            precision: shown(f"{loss}, TRL {precision}, 2 passes", with_trl(work, loss, loss, batch, precision, 2))
            for precision in ("fp32", "autocast", "bf16")
        }
        best = max(speeds, key=speeds.__getitem__)
        for passes in (4, 8):
            shown(f"{loss}, TRL {best}, {passes} passes", with_trl(work, loss, loss, batch, best, passes))


if __name__ == "__main__":
    main(*(Path(path).absolute() for path in sys.argv[1:4]), sys.argv[4:])
