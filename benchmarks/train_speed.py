"""Training speed beside transformers' MarianMT: the same model size, vocabulary, batches and cores, in turn.

python benchmarks/train_speed.py [--rounds 3] [--steps 20] [key=value ...]

Needs the `benchmark` extra. Counts real target tokens over wall time, with the optimizer. Our time includes
building batches; MarianMT's are built beforehand. It runs in a bare loop with fused Adam, which is faster than its
Trainer, in two ways: each step as one padded batch, and sorted by length into parts to cut the padding.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from manyheads.config.loading import load_config
from manyheads.config.schema import Config
from manyheads.data.examples import Examples
from manyheads.data.manifest import Manifest
from manyheads.data.order import Order
from manyheads.data.stream import training_steps
from manyheads.data.tokenizer import BOS, EOS, PAD
from manyheads.launcher.job import LocalJob
from manyheads.launcher.machine import core_count
from manyheads.launcher.stages import TRAINING_MODULES, prepare_and_choose_layout
from manyheads.parallel.grid import Grid

DEFAULTS = "run_dir=runs/train-speed data.vocab_size=8000 model.dropout=0.1 model.norm=post train.batch_tokens=2048"
WARM_UP_STEPS = 3


def tokens_per_second(step: Callable[[], int], steps: int) -> float:
    for _ in range(WARM_UP_STEPS):
        step()
    start = time.perf_counter()
    return sum(step() for _ in range(steps)) / (time.perf_counter() - start)


def ours(config: Config, steps: int, grid: Grid) -> float:
    from manyheads.training.learner import Learner

    learner = Learner(config, grid)
    learner.start_afresh()
    batches = learner.steps(0, 0)

    def step() -> int:
        batch = next(batches)
        grid.world.sum_(learner.update(batch).loss).item()
        return batch.target_tokens

    return tokens_per_second(step, steps)


def padded_parts(examples: Examples, parts: int) -> list[dict[str, torch.Tensor]]:
    batches = []
    for members in np.array_split(np.argsort(examples.lengths.sum(1)), parts):
        part = examples.take(members)
        source, target = (
            pad_sequence(
                list(torch.from_numpy(side.tokens.astype(np.int64)).split(side.lengths.tolist())), True, padding
            )
            for side, padding in ((part.source, PAD), (part.target, -100))
        )
        batches.append({"input_ids": source, "attention_mask": source != PAD, "labels": target})
    return batches


def marian(config: Config, steps: int, parts: int) -> float:
    from transformers import MarianConfig, MarianMTModel

    torch.set_num_threads(core_count())
    shape, size = config.model, config.train.batch_tokens
    stacks = {
        "layers": (shape.encoder_layers, shape.decoder_layers),
        "attention_heads": [shape.heads] * 2,
        "ffn_dim": [shape.d_ff] * 2,
    }
    settings = {
        f"{side}_{key}": value
        for key, pair in stacks.items()
        for side, value in zip(("encoder", "decoder"), pair, strict=True)
    }
    model = MarianMTModel(
        MarianConfig(
            vocab_size=Manifest.of(config.data_dir).vocab_size,
            d_model=shape.d_model,
            dropout=shape.dropout,
            activation_function=shape.activation,
            scale_embedding=True,
            pad_token_id=PAD,
            eos_token_id=EOS,
            decoder_start_token_id=BOS,
            use_cache=False,
            **settings,
        )
    ).train()
    adam = torch.optim.AdamW(model.parameters(), 1e-4, config.optimizer.betas, config.optimizer.eps, fused=True)
    stream = islice(training_steps(Order.of(config), 0, size, size, 0, 1), WARM_UP_STEPS + steps)
    batches = iter([(padded_parts(data.micro_batches[0].examples, parts), data.target_tokens) for data in stream])

    def step() -> int:
        inputs, tokens = next(batches)
        for part in inputs:
            labels = part.pop("labels")
            logits = model(**part, decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels)).logits
            loss = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), labels.flatten(), reduction="sum", label_smoothing=config.train.label_smoothing
            )
            (loss / tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip_norm or torch.inf)
        adam.step()
        adam.zero_grad()
        return tokens

    return tokens_per_second(step, steps)


def in_a_new_process(work: Callable[[], float]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    config, job = load_config("multi30k", DEFAULTS.split() + options.overrides), LocalJob()
    layout = prepare_and_choose_layout(config, job)
    runners = {"manyheads": partial(job.on_ranks, partial(ours, config, options.steps), layout, TRAINING_MODULES)}
    for name, parts in {"one padded batch": 1, "2 sorted parts": 2, "4 sorted parts": 4}.items():
        runners[f"MarianMT, {name}"] = partial(in_a_new_process, partial(marian, config, options.steps, parts))
    rounds = [{name: run() for name, run in runners.items()} for _ in range(options.rounds)]
    print(f"{core_count()} cores; manyheads on {layout}\n{'':28}{'tokens/s':>10}{'range':>16}{'ours / this':>14}")
    for name in runners:
        speeds = [speeds[name] for speeds in rounds]
        ratio = statistics.median(speeds["manyheads"] / speeds[name] for speeds in rounds)
        print(f"{name:28}{statistics.median(speeds):>10,.0f}{min(speeds):>9,.0f}-{max(speeds):<6,.0f}{ratio:>14.2f}")


if __name__ == "__main__":
    main()
