"""What `speed.py` times of manyheads. Each function runs on every rank."""

import os
import resource
import statistics
import time
import timeit
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from manyheads.backends.generic import DTYPES
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.progress import Progress, Routes
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.decode import DecodeConfig
from manyheads.config.schema import Config
from manyheads.data.loader.stream import MicroBatch
from manyheads.parallel.grid import Grid
from manyheads.ranks.layout import cpu_model_bytes
from manyheads.ranks.machine import reuse_freed_memory
from manyheads.tasks.trained import load_trained
from manyheads.training.checkpoints import Checkpoints
from manyheads.training.routes.trial import random_examples
from manyheads.training.step_sources import Step
from manyheads.training.trainer import Trainer
from manyheads.training.trial import make_ready


def keep_to_one_core(grid: Grid) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[grid.world.rank]])
    torch.set_num_threads(1)


def training(config: Config, warm_up: int, steps: int, one_core: bool, grid: Grid) -> dict[str, float]:
    """Target tokens a second, with loading and the optimizer; and the peak resident MiB."""
    if one_core:
        keep_to_one_core(grid)
    reuse_freed_memory(cpu_model_bytes(config))
    trainer = Trainer(config, grid)
    make_ready(trainer, Routes(), trainer.start_afresh)
    batches = trainer.steps(0, 0)
    tokens = 0
    for number in range(-warm_up, steps):
        if number == 0:
            grid.world.gather(None)
            start = time.perf_counter()
            tokens = 0
        step = next(batches)
        grid.world.sum_(trainer.update(step).loss).item()
        tokens += step.target_tokens
    speed = tokens / (time.perf_counter() - start)
    return {"speed": speed, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def saving(config: Config, grid: Grid) -> dict[str, float]:
    """Seconds that training waits for a save, with a copy and without. The initial weights stay as a checkpoint."""
    trainer = Trainer(config, grid)
    run = RunFolder(config.run_dir)
    seconds = {}
    trainer.start_afresh()
    with run.lease() as lease, closing(Checkpoints(run, lease, trainer)) as checkpoints:
        for name, in_background in {"copy": True, "no copy": False}.items():
            start = time.perf_counter()
            checkpoints.save(Progress(data_fingerprint="", step=1), in_background)
            seconds[name] = time.perf_counter() - start
            checkpoints.finish()
    return seconds


def decoding(
    model: Path, sources: list[list[int]], decode: DecodeConfig, precision: str, grid: Grid
) -> dict[str, float]:
    """Sentences a second, from ids to ids. The data ranks share each batch of sentences of like length."""
    ensemble = load_trained([ModelFolder.find(model)], grid, precision).ensemble

    def search(lines: list[int]) -> list:
        return ensemble.hypotheses([sources[line] for line in lines], lines, decode, 1)

    search(list(range(4)))
    grid.world.gather(None)
    start = time.perf_counter()
    found = ensemble.in_batches(dict(enumerate(map(len, sources))), decode, search)
    speed = len(sources) / (time.perf_counter() - start)
    return {"speed": speed, "tokens": statistics.mean(len(best.ids) for (best,) in found.values())}


def product_peak(grid: Grid) -> float:
    """GFLOP/s of large products by the fastest of torch's routes, on all ranks at once. Each gives its median."""
    keep_to_one_core(grid)  # new processes can share one for longer than this takes
    peaks = []
    for dtype in dict.fromkeys([torch.float32, DTYPES[grid.backend.precision("auto")]]):
        x, weight = torch.randn(2, 1024, 1024, dtype=dtype)
        for multiply in (
            partial(torch.mm, x, weight.T),
            partial(grid.backend.linear, x, weight),
            partial(grid.backend.fixed_linear(weight), x, None),
        ):
            grid.world.gather(None)
            with torch.no_grad():
                seconds = statistics.median(timeit.repeat(multiply, number=1, repeat=15))
            peaks.append(sum(grid.world.gather(2 * 1024**3 / seconds / 1e9)))
    return max(peaks)


def idle_time(config: Config, steps: int, grid: Grid) -> dict[str, float]:
    """Seconds of a step in which a rank's core does nothing, as the mean over the ranks; and the fullest's peak MiB."""
    keep_to_one_core(grid)
    reuse_freed_memory(cpu_model_bytes(config))
    trainer = Trainer(config, grid)
    trainer.start_afresh()
    idle = []
    seconds = []
    for step in list(islice(trainer.steps(0, 0), steps + 1)):
        assert len(step.batches) == 4
        grid.world.gather(None)
        start = time.perf_counter()
        busy = time.process_time()
        grid.world.sum_(trainer.update(step).loss)
        idle.append(time.perf_counter() - start - (time.process_time() - busy))
        seconds.append(time.perf_counter() - start)
    return {
        "idle seconds": statistics.mean(grid.world.gather(statistics.median(idle[1:]))),
        "step seconds": statistics.median(seconds[1:]),
        "MiB": max(grid.world.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)),
    }


def one_example(config: Config, tokens: int, grid: Grid) -> dict[str, float]:
    """Seconds of a step on one synthetic pair with so many tokens a side, and the MiB of its activations on a rank."""
    keep_to_one_core(grid)
    trainer = Trainer(config, grid)
    trainer.start_afresh()
    short, long = (
        trainer.batch(MicroBatch(random_examples(trainer, np.array([[length, length]]), seed=0)), 1)
        for length in (256, tokens)
    )
    trainer.update(Step(1, [short], 0, 0))
    grid.world.gather(None)
    with _saved_storages(trainer) as sizes:
        start = time.perf_counter()
        trainer.update(Step(2, [long], 0, 0))
    return {"step seconds": time.perf_counter() - start, "MiB": max(grid.world.gather(sum(sizes.values()))) / 2**20}


def activations(config: Config, grid: Grid) -> dict[str, float]:
    """What a micro-batch's forward pass keeps for its backward pass, without the weights, on the fullest rank."""
    trainer = Trainer(config, grid)
    with _saved_storages(trainer) as sizes:
        trainer.model(next(trainer.steps(0, 0)).batches[0])
    return {"MiB": max(grid.world.gather(sum(sizes.values()))) / 2**20}


@contextmanager
def _saved_storages(trainer: Trainer) -> Iterator[dict[int, int]]:
    """The bytes of each storage that one forward pass within the block saves, but for the weights'."""
    sizes = {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in trainer.model.parameters()}

    def note(saved: torch.Tensor) -> torch.Tensor:
        storage = saved.untyped_storage()
        if storage.data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        yield sizes
