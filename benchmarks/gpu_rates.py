"""Measure the rates that the planner otherwise assumes, on this machine's GPUs, for `manyheads plan --rates`.

python benchmarks/gpu_rates.py [FILE]

The link between GPUs is measured only where there are several. This has not run on a real GPU.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from news_like import write_corpus

from manyheads.backends.choice import first_gpu
from manyheads.backends.generic import DTYPES
from manyheads.backends.gpus import Gpu
from manyheads.config.loading import load_config
from manyheads.config.optimizer import OptimizerConfig
from manyheads.config.schema import Config
from manyheads.data.shards import BLOCK_EXAMPLES
from manyheads.parallel.grid import Grid
from manyheads.parallel.watchdog import beat
from manyheads.planner.hardware import Hardware
from manyheads.planner.rates import Rates, RatesFile
from manyheads.ranks.job import LocalJob
from manyheads.ranks.layout import Layout
from manyheads.workflow.stages import TRAINING_MODULES

ROUNDS = 3
MANY_PASSES = 4


class Sizes(NamedTuple):
    """How much work is timed. The defaults keep a GPU busy for far longer than a launch takes."""

    wide: int = 4096
    narrow: int = 512
    many_tokens: int = 16384
    few_tokens: int = 512
    elements: int = 1 << 26  # of fp32, in a tensor that is copied, reduced or updated
    repeats: int = 10
    model: tuple[str, ...] = ()  # overrides of `base`, whose steps show the host's costs


def seconds_of(work: Callable[[], object], grid: Grid, repeats: int) -> float:
    """Return the median time of one call. The device finishes its queue only after each round of calls."""
    work()
    rounds = []
    for _ in range(ROUNDS):
        grid.backend.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        grid.backend.synchronize()
        rounds.append((time.perf_counter() - start) / repeats)
        beat()
    return statistics.median(rounds)


def product_flops(grid: Grid, width: int, tokens: int, dtype: torch.dtype, repeats: int) -> float:
    """Return the FLOPs a second of a feed-forward matrix's three products: its output and its two gradients."""
    x = torch.randn(tokens, width, dtype=dtype, device=grid.device)
    weight = torch.randn(4 * width, width, dtype=dtype, device=grid.device)

    def multiply() -> None:
        y = x @ weight.T
        torch.mm(y, weight)
        torch.mm(y.T, x)

    return 3 * 2 * tokens * weight.numel() / seconds_of(multiply, grid, repeats)


def half_speed_size(small: int, large: int, slowdown: float) -> float | None:
    """Solve the planner's curve, `size / (size + half)`, for `half`, given how much slower the small size is.

    No such curve falls faster than the size does, and then there is no answer.
    """
    if slowdown >= large / small:
        return None
    return max((slowdown - 1) / (1 / small - slowdown / large), 0)


def product_rates(grid: Grid, gpu: Gpu, sizes: Sizes) -> dict[str, float]:
    """Fit the planner's curve to a large product, a narrow one, and one over few tokens."""
    dtype = DTYPES[grid.backend.precision("auto")]
    large = product_flops(grid, sizes.wide, sizes.many_tokens, dtype, sizes.repeats)
    narrow = product_flops(grid, sizes.narrow, sizes.many_tokens, dtype, sizes.repeats)
    short = product_flops(grid, sizes.wide, sizes.few_tokens, dtype, sizes.repeats)
    in_fp32 = product_flops(grid, sizes.wide, sizes.many_tokens, torch.float32, repeats=1)
    halves = {
        "half_speed_width": half_speed_size(sizes.narrow, sizes.wide, large / narrow),
        "half_speed_tokens": half_speed_size(sizes.few_tokens, sizes.many_tokens, large / short),
    }
    found = {name: size for name, size in halves.items() if size is not None}
    curve = Rates(**found)
    best = large * (1 + curve.half_speed_width / sizes.wide) * (1 + curve.half_speed_tokens / sizes.many_tokens)
    return found | {"product_share": best / (gpu.teraflops * 1e12), "fp32_slowdown": large / in_fp32}


def copy_rates(grid: Grid, gpu: Gpu, sizes: Sizes) -> dict[str, float]:
    """Time copies within the device's memory, and to the host's and back."""
    source = torch.ones(sizes.elements, device=grid.device)
    target = torch.empty_like(source)
    on_host = torch.ones(sizes.elements, pin_memory=not grid.backend.on_host)

    def there_and_back() -> None:
        on_host.copy_(source, non_blocking=True)
        target.copy_(on_host, non_blocking=True)

    in_memory = 2 * source.nbytes / seconds_of(partial(target.copy_, source), grid, sizes.repeats)
    return {
        "memory_share": in_memory / (gpu.memory_bandwidth * 1e9),
        "pcie_bytes_per_second": 2 * source.nbytes / seconds_of(there_and_back, grid, sizes.repeats),
    }


def collective_rates(grid: Grid, gpu: Gpu, sizes: Sizes) -> dict[str, float]:
    """Time the launch of a tiny all-reduce, and on several ranks the bus bandwidth of a large one."""
    tiny = torch.zeros(1, device=grid.device)
    dist.all_reduce(tiny)  # the first one connects the ranks
    launches = []
    for _ in range(10 * sizes.repeats):
        start = time.perf_counter()
        dist.all_reduce(tiny)
        launches.append(time.perf_counter() - start)
    found = {"collective_host_seconds": statistics.median(launches)}
    if grid.world.size > 1:
        large = torch.zeros(sizes.elements, device=grid.device)
        sent = 2 * large.nbytes * (1 - 1 / grid.world.size)
        seconds = seconds_of(partial(dist.all_reduce, large), grid, sizes.repeats)
        found["link_share"] = sent / seconds / (gpu.link_bandwidth * 1e9)
    return found


def host_adam_rate(grid: Grid, sizes: Sizes) -> dict[str, float]:
    """Time the trainer's own Adam on this rank's share of the host's cores."""
    settings = OptimizerConfig()
    optimizer = settings.build(settings)
    weights = torch.ones(sizes.elements)
    gradient = torch.ones(sizes.elements)
    state = {name: torch.zeros(sizes.elements) for name in optimizer.state}
    update = partial(optimizer.step, weights, gradient, state, lr=1e-3, weight_decay=0.0, count=1)
    return {"host_adam_per_second": sizes.elements / seconds_of(update, grid, repeats=1)}


def hardware_rates(gpu: Gpu, sizes: Sizes, grid: Grid) -> dict[str, float]:
    """Measure all that needs no model. Every rank does so at once, since in training they share the host too."""
    found = product_rates(grid, gpu, sizes)
    grid.world.gather(None)
    found |= copy_rates(grid, gpu, sizes)
    found |= collective_rates(grid, gpu, sizes)
    return found | host_adam_rate(grid, sizes)


def host_costs(one_pass: float, many_passes: float, layers: int) -> dict[str, float]:
    """Divide the times of a step of one pass and of one of `MANY_PASSES` between each layer and the step itself."""
    a_pass = (many_passes - one_pass) / (MANY_PASSES - 1)
    if not 0 < a_pass < one_pass:  # other work on the machine has spoilt the timings
        return {}
    return {"layer_host_seconds": a_pass / layers, "step_host_seconds": one_pass - a_pass}


def training_rates(config: Config, sizes: Sizes, grid: Grid) -> dict[str, float]:
    """Time real steps whose passes have so few tokens that a GPU always waits for the host."""
    from manyheads.training.trainer import Trainer

    trainer = Trainer(config, grid)
    trainer.start_afresh()
    step = next(trainer.steps(0, 0))
    seconds = []
    for passes in (1, MANY_PASSES):
        repeated = step._replace(batches=[step.batches[0]] * passes)
        seconds.append(seconds_of(partial(trainer.update, repeated), grid, sizes.repeats))
    return host_costs(*seconds, layers=config.model.depth)


def measure(path: Path, name: str, memory: float, ranks: int, sizes: Sizes) -> None:
    """Write the rates of this machine's `ranks` devices, which have this name and this many GiB."""

    def write(found: dict[str, float]) -> None:
        RatesFile(gpu=name, gpu_memory=memory, torch=str(torch.__version__), rates=Rates(**found)).write(path)

    gpu = Hardware.of(name, memory, ranks).gpu
    found = LocalJob().on_ranks(partial(hardware_rates, gpu, sizes), Layout(data=ranks))
    write(found)  # compiling the layers comes next, and may take more time than `make gpu` has left
    with tempfile.TemporaryDirectory() as scratch:
        few_tokens = ["train.batch_tokens=256", "train.micro_batch_tokens=256"]
        config = load_config("base", [f"run_dir={scratch}", *few_tokens, *sizes.model])
        config.data_dir.mkdir()
        write_corpus(config.data_dir, BLOCK_EXAMPLES)
        found |= LocalJob().on_ranks(partial(training_rates, config, sizes), Layout(), TRAINING_MODULES)
    write(found)


if __name__ == "__main__":
    if not torch.cuda.device_count():
        sys.exit("The rates can be measured only on a machine with a GPU.")
    output = Path(sys.argv[1] if sys.argv[1:] else "gpu-rates.json")
    measure(output, *first_gpu(), torch.cuda.device_count(), Sizes())
    print(output.read_text())
