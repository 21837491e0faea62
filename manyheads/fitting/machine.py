"""The rough speed of the machines that a run is to train on.

It is nominal and never timed, so that one machine always gets the same model. An error in it costs little: the loss is
flat around the best size, and the run's length is timed all the same.
"""

from typing import NamedTuple, Self

from manyheads.backends.choice import core_count, cpu_has_bf16, first_gpu, gpu_count
from manyheads.backends.gpus import GPUS, Gpu, find_gpu
from manyheads.config.schema import Config
from manyheads.wording import plural

_BF16_CORE_FLOPS = 200e9  # in training, as measured on Zen 5
_FP32_CORE_FLOPS = 60e9
_GPU_SHARE = 0.5  # of the datasheet's peak, for a very wide model. This and the next three are assumed
_GPU_HALF_SPEED_WIDTH = 512
_GPU_STEP_OVERHEAD = 0.01  # seconds, for the host's work and the last exchanges
_FEWEST_TOKENS_A_GPU = 8192
_FEWEST_TOKENS_A_CORE = 512


class Machine(NamedTuple):
    """All the devices of a job, taken together."""

    name: str  # as in "2 CPU cores"
    peak_flops: float
    half_speed_width: int  # the `d_model` at which training reaches half of that peak
    fewest_batch_tokens: int  # that keep every device busy
    step_overhead: float = 0.0  # the seconds of a step beside its arithmetic

    @classmethod
    def of_gpus(cls, gpu: Gpu, count: int) -> Self:
        """Return the machine with this many GPUs of one kind."""
        flops = count * gpu.teraflops * 1e12 * _GPU_SHARE
        return cls(plural(count, "GPU"), flops, _GPU_HALF_SPEED_WIDTH, count * _FEWEST_TOKENS_A_GPU, _GPU_STEP_OVERHEAD)

    @classmethod
    def of_cores(cls, count: int) -> Self:
        """Return the machine with this many cores like those at hand."""
        flops = count * (_BF16_CORE_FLOPS if cpu_has_bf16() else _FP32_CORE_FLOPS)
        return cls(plural(count, "CPU core"), flops, 0, count * _FEWEST_TOKENS_A_CORE)

    def flops(self, width: int) -> float:
        """Return the operations a second with which it trains a model of this width."""
        return self.peak_flops * width / (width + self.half_speed_width)


def machine_at_hand(config: Config, ranks: int | None) -> Machine:
    """Return the devices here that the config will use. `ranks` is given if a launcher has started them."""
    gpus = gpu_count()
    if not gpus:
        return Machine.of_cores(max(core_count(), ranks or 1))
    parallel = config.parallel
    if parallel.data != "auto":
        gpus = parallel.data * parallel.ranks_an_example
    name, _ = first_gpu()
    return Machine.of_gpus(find_gpu(name) or GPUS["a100"], ranks or gpus)
