"""What is known of GPUs without one, and without torch: for the CUDA backend and for the planner."""

import math
import re
from typing import NamedTuple

from manyheads.config.choice import SeamChoice
from manyheads.config.model import ModelConfig
from manyheads.config.resolved import ModelSpec
from manyheads.config.schema import Config

# Logits in a chunk of the loss: on a GPU enough to fill it, and on a CPU few enough for its cache.
LOSS_CHUNK_LOGITS = 1 << 27
CPU_LOSS_CHUNK_LOGITS = 1 << 21
LOSS_CHUNK_TOKENS = 256  # the fewest in a chunk, since each chunk reads the whole matrix

# CUDA graphs keep a step's passing memory for good. Validation, and a step that cannot be replayed, need as much again.
GRAPH_MEMORY_FACTOR = 2.5


class Gpu(NamedTuple):
    """The published figures of one kind of GPU."""

    memory: float  # GiB
    teraflops: float  # dense, in 16 bits
    memory_bandwidth: float  # GB/s
    link_bandwidth: float  # GB/s each way to the node's other GPUs: NVLink, or PCIe where there is none
    is_ampere_or_later: bool = True  # and so has bf16 and flash attention
    has_fp8: bool = True


GPUS = {
    "v100": Gpu(32, 125, 900, 150, is_ampere_or_later=False, has_fp8=False),
    "a100": Gpu(80, 312, 2039, 300, has_fp8=False),
    "a100-40gb": Gpu(40, 312, 1555, 300, has_fp8=False),
    "l40s": Gpu(45, 362, 864, 32),
    "h100": Gpu(80, 989, 3350, 450),
    "h100-pcie": Gpu(80, 756, 2000, 64),
    "h100-nvl": Gpu(93, 835, 3900, 64),
    "h200": Gpu(140, 989, 4800, 450),
    "gh200": Gpu(95, 989, 4000, 450),
    "b200": Gpu(178, 2250, 8000, 900),
}


_PCIE_BANDWIDTH = 32
_MIG_SLICES = 7


def find_gpu(name: str) -> Gpu | None:
    """Return the figures of the GPU that a device's or a SLURM resource's name means, or None if it is not known.

    Such names are `NVIDIA A100-SXM4-40GB`, `v100_16` and `a100_3g.20gb`.
    """
    chips = "|".join(kind for kind in GPUS if "-" not in kind)
    match = re.search(rf"({chips})(?=\D|$|\d\dg)(.*)", name.lower())  # an A1000 is no A100
    if not match:
        return None
    chip, rest = match.groups()
    sizes = re.findall(r"(?<!\d)(\d+) ?gi?b|(?<![\d.])(\d{2,3})(?:g|\b|_)", rest)
    memory = int("".join(sizes[-1])) if sizes else math.inf
    variants = [f"{chip}-{word}" for word in (f"{memory}gb", *re.findall("[a-z]+", rest))]
    gpu = next((GPUS[variant] for variant in variants if variant in GPUS), GPUS[chip])
    if "pcie" in rest and f"{chip}-pcie" not in GPUS:
        gpu = gpu._replace(link_bandwidth=_PCIE_BANDWIDTH)
    if mig := re.search(r"([1-7])g[._-]\d+gb", rest):
        share = int(mig[1]) / _MIG_SLICES
        gpu = gpu._replace(teraflops=gpu.teraflops * share, memory_bandwidth=gpu.memory_bandwidth * share)
    return gpu._replace(memory=min(gpu.memory, memory))  # a name's GB are more than the GiB that can be used


def flash_obstacle(config: ModelConfig) -> str | None:
    """Return why flash attention cannot serve this model, or None if it can."""
    if config.attention_dropout:
        return "it has no attention dropout"
    if config.attention_cap:
        return "it caps no scores"
    if config.positions.cls.acts_on == "scores":
        return "it takes no position bias"
    if config.key_size != config.value_size or config.key_size % 8 or config.key_size > 256:
        return "it needs d_k = d_v, a multiple of 8 up to 256"
    return None


def model_capture_obstacle(model: ModelSpec) -> str | None:
    """Return why this model's layers cannot be replayed from a CUDA graph, in training or decoding, or else None."""
    choices: list[SeamChoice] = [layer.feed_forward for layer in model.layers]
    choices += model.position_encodings.values()
    choices += [layer.attention for layer in model.layers]
    for choice in choices:
        if not choice.cls.captures:
            return choice.cls.capture_obstacle or f"{choice.seam.key}={choice.name} is not declared with captures=True"
    return None


def exchange_obstacle(tensor_ranks: int, library: str) -> str | None:
    """Return why a tensor group's exchanges cannot be in a CUDA graph, or None if they can."""
    return "gloo's exchanges cannot be captured" if tensor_ranks > 1 and library == "gloo" else None


def capture_obstacle(config: Config, zero: int) -> str | None:
    """Return why this run's passes cannot be replayed from CUDA graphs under this ZeRO stage, or else None.

    It goes by what the config shows.
    """
    model = config.resolved_model()
    if zero > 1:
        return f"under parallel.zero={zero}, gradients take new memory in each pass"
    if config.parallel.context > 1:
        return "parallel.context exchanges another count of tokens for each batch"
    if config.parallel.zero_bubble:
        return "parallel.zero_bubble takes each backward pass apart"
    if config.parallel.activation_offload:
        return "parallel.activation_offload takes new memory on the host in each pass"
    if not model.decoder_layers:
        return "a model with no decoder pools other tokens for each batch"
    if model.is_prompted:
        return "each batch has its answers at other places among its prompts"
    if model.layer_drop:
        return "model.layer_drop runs other layers in each step"
    for layer in model.layers:
        if layer.kind.cls.capture_obstacle:
            return layer.kind.cls.capture_obstacle
    if config.train.loss.cls.mean_over != "labels":
        return f"train.loss={config.train.loss.name} is a mean over examples"
    if config.task.cls.training_columns:
        return f"the examples of task={config.task} have further columns"
    if any(settings.data.has_alignments for settings in config.after(0)):
        return "each batch has other alignments"
    if not config.train.loss.cls.captures:
        return f"train.loss={config.train.loss.name} is not declared with captures=True"
    return model_capture_obstacle(model)
