"""manyheads at its defaults and its peers in turn, on the same model size, vocabulary and sentences.

python benchmarks/speed.py [--rounds 3] [--release COMMIT] [CASE ...]

The cases: tiny-base, base, fp32, bf16, same-batches, memory, scaling, checkpoint; on a GPU, gpu-base, gpu-big.
Speeds are real target tokens over wall time, with the optimizer. Eole comes from PyPI, into the cache. The cases
fp32 and bf16 hold this tree against the commit that `--release` names. `decoding.py` times decoding.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import ours
from news_like import write_corpus
from peer_runner import run_peer
from tabulate import tabulate

from manyheads.backends.choice import core_count, first_gpu, gpu_count
from manyheads.backends.gpus import GPUS, find_gpu
from manyheads.config.loading import load_config
from manyheads.config.schema import Config
from manyheads.data.loader.order import Order
from manyheads.data.manifest import Manifest
from manyheads.model.description import describe
from manyheads.ranks.job import LocalJob
from manyheads.ranks.layout import Layout, choose_layout
from manyheads.workflow.stages import TRAINING_MODULES, prepare_data

Runners = dict[str, Callable[[int], dict[str, float]]]  # each takes the round's number

_CONTENDER = 0.8
PRECISIONS = ("fp32", "bf16")
STEPS = {"tiny-base": (20, 20), "base": (2, 3)}  # to warm up with, and to time
TOKENS_A_CORE = 2048
GPU_TOKENS = {"gpu-base": 3125, "gpu-big": 25000}  # an eighth of the paper's step, and all of it
PEERS = [f"MarianMT, {precision}{ranks}" for precision in PRECISIONS for ranks in ("", ", a process a core")]
UPPER_BOUNDS = [f"MarianMT, {precision}, a process a core, no exchange" for precision in PRECISIONS]

on_ranks = partial(LocalJob().on_ranks, preload=TRAINING_MODULES)


def config_of(size: str, folder: Path, text: str, *overrides: str) -> Config:
    """On Multi30k with 8,000 pieces, or on synthetic ids of news length with 32,000. Post-norm, as MarianMT is."""
    run_dir = tempfile.mkdtemp(dir=folder)
    places = [f"run_dir={run_dir}", f"data.dir={folder / text}", "model.norm=post", "model.dropout=0.1"]
    config = load_config(size, [*places, *overrides])
    if text == "multi30k":
        config = config.model_copy(update={"data": load_config(text, [places[1], "data.vocab_size=8000"]).data})
        config = config.model_copy(update={"data": config.data.model_copy(update={"subword_dropout": 0.0})})
        prepare_data(config)
    elif not config.data_dir.exists():
        config.data_dir.mkdir()
        write_corpus(config.data_dir, 64_000)
    return config


def training(config: Config, warm_up: int, steps: int, peers: list[str], layout: Layout | None = None) -> Runners:
    manifest = Manifest.of(config.data_dir)
    window, order = next(Order(config.data_dir, config.seed, config.resolved_data).windows(0))
    window = window.take(order)
    sides = (
        [ids.tolist() for ids in np.split(side.tokens, side.starts[1:])] for side in (window.source, window.target)
    )
    (config.data_dir.parent / "pairs.json").write_text(json.dumps(list(zip(*sides, strict=True))))
    job = {
        "folder": str(config.data_dir.parent),
        "device": "cuda" if gpu_count() else "cpu",
        "model": config.model.model_dump(),
        "vocab_size": manifest.vocab_size,
        "batch_tokens": config.train.batch_tokens,
        "clip_norm": config.optimizer.clip_norm,
        "warm_up": warm_up,
        "steps": steps,
    }

    def marian(precision: str, processes: int, number: int, batches: str = "like") -> dict[str, float]:
        settings = job | {"round": number, "precision": precision}
        return run_peer("transformers", "marian.py", settings, batches, processes=processes)

    layout = layout or choose_layout(config, manifest)
    everyone = {
        **{f"MarianMT, {precision}": partial(marian, precision, 1) for precision in PRECISIONS},
        **{
            f"MarianMT, {precision}, a process a core": partial(marian, precision, core_count())
            for precision in PRECISIONS
        },
        **{
            f"MarianMT, {precision}, a process a core, no exchange": partial(
                marian, precision, core_count(), batches="apart"
            )
            for precision in PRECISIONS
        },
        "MarianMT, our batches": partial(marian, "fp32", 1, batches="same"),
        "Eole, fp32": lambda number: run_peer("eole", "eole_train.py", job | {"round": number}),
    }
    work = partial(ours.training, config, warm_up, steps, False)
    return {"manyheads": lambda _: on_ranks(work, layout), **{name: everyone[name] for name in peers}}


def against_release(config: Config, warm_up: int, steps: int, commit: str) -> Runners:
    tree = config.run_dir / "release"
    layout = choose_layout(config, Manifest.of(config.data_dir))
    subprocess.run(["git", "archive", "-o", f"{tree}.tar", commit], cwd=Path(__file__).parents[1], check=True)
    shutil.unpack_archive(f"{tree}.tar", tree)
    (config.run_dir / "timed.yaml").write_text(
        json.dumps(config.model_dump(mode="json", exclude_defaults=True))
    )  # with no new key
    job = {"config": str(config.run_dir / "timed.yaml"), "layout": layout, "warm_up": warm_up, "steps": steps}
    return training(config, warm_up, steps, []) | {commit: lambda _: run_peer("manyheads", "release.py", job, tree)}


def scaling(folder: Path) -> Runners:
    def run(layout: Layout, _: int) -> dict[str, float]:
        config = config_of("base", folder, "multi30k", "train.batch_tokens=8192", "train.micro_batch_tokens=1080")
        parallel = config.parallel.model_copy(update=layout._asdict())
        return on_ranks(partial(ours.training, config.model_copy(update={"parallel": parallel}), 0, 1, True), layout)

    names = ("tensor", "pipeline", "data")
    return {"one rank": partial(run, Layout()), **{f"{n}=2": partial(run, Layout(**{n: 2})) for n in names}}


def report(runners: Runners, rounds: int, measure: str = "speed", config: Config | None = None) -> None:
    """Medians, ranges, and the median over rounds of the first runner's figure over each other's."""
    peaks = []
    results = []
    first = next(iter(runners))
    for number in range(rounds):
        if gpu_count():
            peaks.append((find_gpu(first_gpu()[0]) or GPUS["a100"]).teraflops * 1e3)
        else:
            peaks.append(on_ranks(ours.product_peak, Layout(data=core_count())))
        # A peer's set-up that was far behind its best in the first round is not run again.
        best = (
            max(figure for name, figure in results[0].items() if "manyheads" not in name) if results and config else 0
        )
        chosen = [name for name in runners if not best or name == first or results[0][name] > _CONTENDER * best]
        results.append({name: runners[name](number)[measure] for name in chosen})
    rows = []
    for name in runners:
        values = [result[name] for result in results if name in result]
        ratio = statistics.median(result[first] / result[name] for result in results if name in result)
        rows.append([name, len(values), statistics.median(values), min(values), max(values), ratio])
    print(tabulate(rows, ["", "rounds", measure, "lowest", "highest", f"{first} / this"], floatfmt=",.2f"))
    print(f"Matrix-product peak: {statistics.median(peaks):,.0f} GFLOP/s ({min(peaks):,.0f} to {max(peaks):,.0f})")
    if config:
        manifest = Manifest.of(config.data_dir)
        source = manifest.source_tokens / manifest.examples
        target = manifest.target_tokens / manifest.examples
        work = 3 * sum(describe(config.resolved_model(), manifest.vocab_size).flops(source, target)) / target / 1e9
        share = statistics.median(result[first] * work / peak for result, peak in zip(results, peaks, strict=True))
        print(f"{first} trains at {share:.0%} of it")


def run_case(case: str, rounds: int, release: str, folder: Path) -> None:
    if case in ("tiny-base", "base"):
        config = config_of(case, folder, "multi30k", f"train.batch_tokens={TOKENS_A_CORE * core_count()}")
        report(training(config, *STEPS[case], [*UPPER_BOUNDS, *PEERS, "Eole, fp32"]), rounds, config=config)
    elif case in PRECISIONS:
        for size, counts in STEPS.items():
            config = config_of(size, folder, "multi30k", "train.batch_tokens=2048", f"train.precision={case}")
            report(against_release(config, *counts, release), rounds)
    elif case == "same-batches":
        for size, counts in STEPS.items():
            config = config_of(size, folder, "multi30k", "train.batch_tokens=2048")
            report(training(config, *counts, ["MarianMT, our batches"]), rounds)
    elif case in ("gpu-base", "gpu-big"):
        tokens = GPU_TOKENS[case]
        sizes = (f"train.batch_tokens={tokens}", f"train.micro_batch_tokens={tokens}")
        config = config_of(case[4:], folder, "news", *sizes)
        report(training(config, 5, 30, ["MarianMT, bf16"], Layout()), rounds, config=config)
    elif case == "memory":
        for precision in PRECISIONS:
            sizes = ("base", folder, "news", "train.batch_tokens=4096", f"train.precision={precision}")
            runners = training(config_of(*sizes), 1, 1, [f"MarianMT, {precision}"], Layout())
            recomputing = training(config_of(*sizes, "parallel.activation_checkpointing=true"), 1, 1, [], Layout())
            report(runners | {"manyheads, recomputing": recomputing["manyheads"]}, rounds, "memory")
    elif case == "scaling":
        report(scaling(folder), rounds)
        gains = [on_ranks(ours.product_peak, Layout(data=2)) / on_ranks(ours.product_peak, Layout()) for _ in range(5)]
        print(f"Two cores multiply matrices {statistics.median(gains):.2f} times as fast as one")
    elif case == "checkpoint":
        found = [on_ranks(partial(ours.saving, config_of("base", folder, "multi30k")), Layout()) for _ in range(rounds)]
        for name in found[0]:
            print(f"Training waits, with {name}:", ", ".join(f"{seconds[name]:.2f} s" for seconds in found))


def main() -> None:
    on_cpu = ["tiny-base", "base", "fp32", "bf16", "same-batches", "memory", "scaling", "checkpoint"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--release", default="2d0fdb3")
    parser.add_argument("cases", nargs="*", default=on_cpu)
    options = parser.parse_args()
    for case in options.cases:
        if case not in (["gpu-base", "gpu-big"] if gpu_count() else on_cpu):
            parser.error(f"{case} is not a case for this machine, which has {gpu_count()} GPUs in sight")
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases:
            print(f"\n== {case}", flush=True)
            run_case(case, options.rounds, options.release, Path(scratch))


if __name__ == "__main__":
    main()
