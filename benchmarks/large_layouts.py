"""Experts and the parallelism of large runs, at the size of `base` on two cores.

python benchmarks/large_layouts.py [--rounds 3] [CASE ...]
The cases: experts, expert-parallel, schedules, sequence, context.
With --tatoeba FILE: quality, which takes 25 minutes.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import ours
from speed import PEERS, Runners, config_of, on_ranks, report, training
from tabulate import tabulate

import manyheads
from manyheads.ranks.layout import choose_layout

STEP = "train.batch_tokens=8192"
EXPERTS = "model.experts=8"
SCHEDULES = (
    "",
    "virtual_stages=3",
    "zero_bubble=true",
    "zero_bubble=true virtual_stages=2",
    "zero_bubble=true virtual_stages=3",
)
LONG = 16_384
SMALL_AND_LONG = (
    "model.encoder_layers=2 model.decoder_layers=2 model.d_model=128 model.d_ff=512 model.heads=2 "
    f"model.max_positions={LONG}"
)


def on_layouts(folder: Path, work: Callable, common: str, *layouts: str) -> Runners:
    def run(text: str, _round: int) -> dict[str, float]:
        settings = [f"parallel.{word}" for word in f"data=1 {text}".split()]
        config = config_of("base", folder, "multi30k", *common.split(), *settings)
        return on_ranks(work(config), choose_layout(config, None))

    return {text: partial(run, text) for text in layouts}


def against_the_first(runners: Runners, rounds: int) -> None:
    """Print each runner's medians, and the medians over the rounds of its figures over the first runner's."""
    results = [{name: run(number) for name, run in runners.items()} for number in range(rounds)]
    first = next(iter(runners))
    rows = []
    for name in runners:
        row: dict[str, object] = {"": name}
        for key in results[0][name]:
            row[key] = median(result[name][key] for result in results)
            row[f"{key}, ratio"] = median(result[name][key] / result[first][key] for result in results)
        rows.append(row)
    print(tabulate(rows, "keys", floatfmt=",.3f"))


def experts(folder: Path) -> Runners:
    dense, sparse = (config_of("base", folder, "multi30k", STEP, *more) for more in ([], [EXPERTS]))
    runners = {name.replace("MarianMT", "Switch"): run for name, run in training(sparse, 1, 2, PEERS).items()}
    return runners | {"manyheads, dense": training(dense, 1, 2, [])["manyheads"]}


def quality(folder: Path, tatoeba: Path) -> None:
    for seed in (1, 2):
        for count in (0, 8):
            run = manyheads.train(
                Path(__file__).with_name("tatoeba.yaml"),
                run_dir=folder / f"{seed}-{count}",
                seed=seed,
                model={"experts": count},
                data={"train": [{"path": tatoeba}], "dir": folder / "data"},
            )
            print(f"Seed {seed}, {count} experts: validation loss {run.metrics[-1]['valid/loss']:.3f}", flush=True)


def run_case(case: str, options: argparse.Namespace, folder: Path) -> None:
    if case == "experts":
        report(experts(folder), options.rounds)
    elif case == "expert-parallel":
        work = lambda config: partial(ours.training, config, 1, 2, True)  # noqa: E731
        report(on_layouts(folder, work, f"{STEP} {EXPERTS}", "data=2 expert=2", "data=1", "data=2"), options.rounds)
    elif case == "schedules":
        layouts = (f"pipeline=2 {schedule}" for schedule in SCHEDULES)
        work = lambda config: partial(ours.idle_time, config, 3)  # noqa: E731
        runners = on_layouts(folder, work, "train.batch_tokens=4096 train.micro_batch_tokens=1100", *layouts)
        against_the_first(runners, options.rounds)
    elif case == "context":
        work = lambda config: partial(ours.one_example, config, LONG)  # noqa: E731
        against_the_first(on_layouts(folder, work, SMALL_AND_LONG, "context=1", "context=2"), options.rounds)
    elif case == "sequence":
        layouts = ("tensor=2 sequence=true", "tensor=2", "tensor=1")
        report(on_layouts(folder, partial(partial, ours.activations), "train.batch_tokens=4096", *layouts), 1, "MiB")
    else:
        quality(folder, options.tatoeba)


def main() -> None:
    cases = ["experts", "expert-parallel", "schedules", "sequence", "context"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tatoeba", type=Path)
    parser.add_argument("cases", nargs="*", default=cases)
    options = parser.parse_args()
    if unknown := set(options.cases) - {*cases, *["quality"] * bool(options.tatoeba)}:
        parser.error(f"{min(unknown)} is not a case, or needs --tatoeba")
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases:
            print(f"\n== {case}", flush=True)
            run_case(case, options, Path(scratch))


if __name__ == "__main__":
    main()
