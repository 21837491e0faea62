"""What is known of GPUs without one, and without torch: for the CUDA backend and for the planner."""

from typing import NamedTuple

from manyheads.config.schema import ModelConfig

# Logits in a chunk of the loss: on a GPU enough to fill it, and on a CPU few enough for its cache.
LOSS_CHUNK_LOGITS, CPU_LOSS_CHUNK_LOGITS = 1 << 27, 1 << 21
LOSS_CHUNK_TOKENS = 256  # the fewest in a chunk, since each chunk reads the whole matrix


class Gpu(NamedTuple):
    memory: float  # GiB
    teraflops: float  # dense, in 16 bits
    memory_bandwidth: float  # GB/s
    link_bandwidth: float  # GB/s each way to the node's other GPUs: NVLink, or PCIe where there is none
    has_bf16: bool = True


GPUS = {
    "v100": Gpu(32, 125, 900, 150, has_bf16=False),
    "a100-40gb": Gpu(40, 312, 1555, 300),
    "a100": Gpu(80, 312, 2039, 300),
    "l40s": Gpu(45, 362, 864, 32),
    "h100": Gpu(80, 989, 3350, 450),
    "h200": Gpu(140, 989, 4800, 450),
    "b200": Gpu(178, 2250, 8000, 900),
}


def gpu_kind(name: str) -> str | None:
    """From a device's or a SLURM resource's name, such as `NVIDIA A100-SXM4-40GB`."""
    return next((kind for kind in GPUS if all(part in name.lower() for part in kind.split("-"))), None)


def flash_obstacle(config: ModelConfig) -> str | None:
    """Why flash attention cannot serve this model, if it cannot."""
    if config.attention_dropout:
        return "it has no attention dropout"
    if config.positions == "relative":
        return "it takes no position bias"
    if config.key_size != config.value_size or config.key_size % 8 or config.key_size > 256:
        return "it needs d_k = d_v, a multiple of 8 up to 256"
    return None
