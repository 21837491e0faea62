"""LoRA on flan-t5-base against transformers with PEFT: speed, peak memory, checkpoints and the loss.

python benchmarks/lora.py SOURCES TARGETS WORK_FOLDER [ROUNDS]

Both take the same batches, with adapters of rank 16 on every projection and a dropout of 0.1. PEFT's batches are sorted
by length and split as ours are, so that they hold little padding. It is tried in each precision that the CPU has.
"""

import json
import resource
import statistics
import subprocess
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from ours import training

from manyheads.backends.choice import choose_backend
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.run_config import load_run_config
from manyheads.config.schema import Config
from manyheads.data.loader.order import Order
from manyheads.data.loader.stream import training_steps
from manyheads.interop.weights import hf_order
from manyheads.ranks.job import LocalJob
from manyheads.ranks.layout import Layout

NAME = "google/flan-t5-base"
PREFIX = "translate English to German:"
WARM_UP = 1
STEPS = 3


def overrides(sources: Path, targets: Path, work: Path) -> list[str]:
    corpus = {"source": str(sources), "target": str(targets), "rows": [1, 2000]}
    settings = {"run_dir": work / "run", "train.init_from": work / "start", "data.train": json.dumps([corpus])}
    settings |= {"data.source_lang": "en", "data.target_lang": "de", "train.label_smoothing": 0, "parallel.data": 1}
    return [f"{key}={value}" for key, value in (settings | {"train.batch_tokens": 1024}).items()]


def save_batches(config: Config, path: Path) -> None:
    order = np.array(hf_order(ModelFolder(config.train.init_from).tokenizer()))
    train = config.train
    steps = training_steps(
        Order(config.data_dir, config.seed, config.resolved_data), 0, train.batch_tokens, train.micro_batch_tokens, 0, 1
    )
    batches = [
        [[order[ids].tolist() for ids in np.split(side.tokens, side.starts[1:])] for side in (each.source, each.target)]
        for step in islice(steps, WARM_UP + STEPS)
        for each in [step.micro_batches[0].examples]
    ]
    path.write_text(json.dumps(batches))


def with_peft(batches: Path, precision: str, parts: int) -> dict[str, float]:
    """`parts` passes make a step."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSeq2SeqLM

    model = AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    learning = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(learning, 1e-3, fused=True)
    padded = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    for number, sides in enumerate(json.loads(batches.read_text()), -WARM_UP):
        if number <= 0:
            start = time.perf_counter()
            tokens = 0
        pairs = sorted(zip(*sides, strict=True), key=lambda pair: sum(map(len, pair)))
        count = sum(map(len, sides[1]))
        for rows in np.array_split(np.arange(len(pairs)), parts):
            sources, targets = ([torch.tensor(pairs[row][side]) for row in rows] for side in (0, 1))
            ids = padded(sources)
            labels = padded(targets, padding_value=-100)
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
                loss = model(input_ids=ids, attention_mask=ids != 0, labels=labels, use_cache=False).loss
            (loss * (labels >= 0).sum() / count).backward()
        torch.nn.utils.clip_grad_norm_(learning, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += count
    speed = tokens / (time.perf_counter() - start)
    return {"speed": speed, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def with_ours(settings: list[str]) -> dict[str, float]:
    config = load_run_config("lora", settings)
    layout = Layout(1, 1, config.parallel.data)
    return LocalJob().on_ranks(partial(training, config, WARM_UP, STEPS, False), layout)


def afresh(*arguments: object) -> dict[str, float]:
    done = subprocess.run([sys.executable, __file__, "--one", *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def size(folder: Path, pattern: str = "*") -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))


def main(sources: Path, targets: Path, work: Path, rounds: int = 3) -> None:
    command = [sys.executable, "-m", "manyheads"]
    settings = overrides(sources, targets, work)
    if not (work / "start").exists():
        subprocess.run([*command, "import", NAME, "--output", work / "start", "--prefix", PREFIX], check=True)
    for name, more in {"run": [], "attention": ["train.lora.targets=[query,key,value,out]"]}.items():
        subprocess.run(
            [*command, "train", "lora", *settings, "train.steps=1", f"run_dir={work / name}", *more], check=True
        )
        whole, adapters = (
            size(work / name / "checkpoints/step-00000001", each) / size(work / "start") for each in ("*", "weights*")
        )
        print(f"{more or 'All projections'}: a checkpoint is {whole:.1%} of the model, its weights {adapters:.1%}")
    save_batches(load_run_config("lora", settings), batches := work / "batches.json")
    precisions = ["fp32", *["bf16", "autocast"] * (choose_backend("cpu").precision("auto") == "bf16")]
    ways = {f"PEFT {each}, {n} passes": ("peft", batches, each, n) for each in precisions for n in (2, 4, 8)}
    ways |= {f"manyheads, {n} passes": ("ours", *settings, f"train.micro_batch_tokens={1100 // n}") for n in (1, 2, 4)}
    found = [{name: afresh(*way) for name, way in ways.items()} for _ in range(rounds)]
    for name in ways:
        speeds = [each[name]["speed"] for each in found]
        memory = max(each[name]["memory"] for each in found)
        spread = f"{min(speeds):.1f} to {max(speeds):.1f}"
        print(f"{name}: {statistics.median(speeds):.1f} tokens/s ({spread}), {memory:,.0f} MiB")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--one", "peft", batches, precision, parts]:
            print(json.dumps(with_peft(Path(batches), precision, int(parts))))
        case ["--one", "ours", *settings]:
            print(json.dumps(with_ours(settings)))
        case [sources, targets, work, *rounds]:
            main(*(Path(path).absolute() for path in (sources, targets, work)), *map(int, rounds))
