"""The host's launches in a step of `base`, counted on the pretend GPU, and the share of its tokens that are padding.

python benchmarks/launches.py

It counts one rank of eight, with 3,125 tokens of synthetic sentences of news length. The other ranks are absent. A
launch is a kernel, a copy, an exchange or a graph, from the building of the step's batch to the end of its update.
Without graphs, a compiled layer counts as the launches in the code that the real Inductor writes for it.
"""

import importlib
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

RANKS = 8
STEPS_FOR_PADDING = 300
LAUNCH = re.compile(r"\.run\(|extern_kernels\.|= torch\.ops\.")


def count_inductors_launches() -> None:
    """Have compiled code give zeros, and count as the launches that it holds."""
    import torch
    from support.pretend_gpu import graphs, inductor
    from torch._inductor.graph import GraphLowering

    compiled = inductor.install()
    build = GraphLowering.compile_to_module

    def counting(graph: Any) -> Any:
        module = build(graph)
        outline = module.call
        launches = len(LAUNCH.findall(compiled[-1].code.partition("def call(")[2]))

        def call(inputs: list) -> list:
            for _ in range(launches):
                torch.ops.pretend_gpu.launch()
            with graphs.emulating():
                return [each.zero_() if torch.is_tensor(each) else each for each in outline(inputs)]

        module.call = call
        return module

    GraphLowering.compile_to_module = counting


def count(folder: Path, *overrides: str) -> str:
    os.environ.update(RANK="0", WORLD_SIZE=str(RANKS), LOCAL_RANK="0")
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    importlib.import_module("support.pretend_gpu").install()
    import torch.distributed as dist
    from speed import config_of
    from support.pretend_gpu.graphs import launches

    from manyheads.backends.choice import choose_backend
    from manyheads.data.loader import reader_rotation
    from manyheads.parallel.grid import Grid
    from manyheads.ranks.rank import ignore_renamed_collectives
    from manyheads.training.trainer import Trainer

    ignore_renamed_collectives()
    config = config_of("base", folder, "news", *overrides)
    if config.train.compile:
        count_inductors_launches()
    reader_rotation.FEWEST_RANKS = 2 * RANKS  # no other rank is there to read for this one
    dist.init_process_group("absent", store=dist.HashStore(), rank=0, world_size=RANKS)
    trainer = Trainer(config, Grid.form(choose_backend(), 1, 1))
    trainer.start_afresh()
    for uses_graphs in (False, True, True) if config.train.graphs else (False, False):  # the last one counts
        trainer.use_graphs(uses_graphs)
        before = launches()
        assert trainer.update(next(trainer._steps(0, 0, None))).applied
    found = f"{launches() - before:,} launches"
    if not config.train.graphs:
        return found
    batches = [batch for step in islice(trainer._steps(0, 0, None), STEPS_FOR_PADDING) for batch in step.batches]
    padding = 1 - sum(each.examples.lengths.sum() for each in batches) / sum(sum(each.token_counts) for each in batches)
    return f"{found}. In {STEPS_FOR_PADDING} steps: {len({each.size for each in batches})} sizes, {padding:.1%} padding"


def main() -> None:
    cases = {
        "Compiled layers, no graphs": ["train.graphs=false"],
        "Graphs": ["train.compile=false"],  # what is in a graph makes no difference to the count
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name, overrides in cases.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                print(f"{name}: {pool.submit(count, Path(scratch), *overrides).result()}", flush=True)


if __name__ == "__main__":
    main()
