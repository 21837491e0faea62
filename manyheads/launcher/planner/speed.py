"""The time of a step: matrix products, memory traffic, kernel launches and communication, with no overlap.

The constants are round figures from general experience of these GPUs. None was fitted to a run of this trainer.
"""

from typing import NamedTuple

from manyheads.launcher.planner.memory import rank_parameters, saved_bytes
from manyheads.launcher.planner.workload import Choice, Hardware, Workload
from manyheads.model.costs import layer_flops, stack_sizes

_BEST_PRODUCT = 0.75  # of the datasheet's peak, for large matrices
_HALF_SPEED_WIDTH, _HALF_SPEED_TOKENS = 256, 512  # sizes at which a product reaches half of that
_BEST_BANDWIDTH = 0.75  # of memory's and of a link's
_PASSES_OVER_ACTIVATIONS = 8  # reads and writes, forward and backward, for each byte that is saved
_OPTIMIZER_BYTES = 60  # moved for a parameter: its norm, clipping, Adam, the working copy
_LAYER_HOST_SECONDS = 1.2e-3  # Python and launches for a layer's two passes: the floor for small micro-batches
_HANDOVER_SECONDS = 1e-3  # between stages, for a pass: shapes go first, and the receiver waits for them
_STEP_HOST_SECONDS, _COLLECTIVE_HOST_SECONDS = 5e-3, 6e-5
_HOP_SECONDS = 5e-6
_PCIE_BYTES_A_SECOND, _HOST_ADAM_A_SECOND = 20e9, 3e8
_FP32_SLOWDOWN = 16


class Speed(NamedTuple):
    step_seconds: float
    bubble: float  # the part of the passes' time in which the slowest stage waits
    traffic: dict[str, float]  # bytes that the busiest rank sends in a step, by kind of parallelism


def step_speed(work: Workload, choice: Choice, hardware: Hardware) -> Speed:
    model, gpu, size = work.config.model, hardware.gpu, work.number_bytes
    passes, tokens, stages = work.passes(choice), work.pass_tokens(choice), work.stages(choice)
    width = min(model.d_model, model.d_ff / choice.tensor)
    rate = gpu.teraflops * 1e12 * _BEST_PRODUCT / (_FP32_SLOWDOWN if size == 4 else 1)
    rate *= width / (width + _HALF_SPEED_WIDTH) * tokens / (tokens + _HALF_SPEED_TOKENS)
    memory_rate = gpu.memory_bandwidth * 1e9 * _BEST_BANDWIDTH

    def link_rate(span: int) -> float:
        """For a group whose ranks lie within `span` neighbours."""
        return (
            (gpu.link_bandwidth if span <= hardware.gpus_per_node else hardware.network_bandwidth)
            * 1e9
            * _BEST_BANDWIDTH
        )

    flops = layer_flops(model, work.vocab_size, *work.lengths)
    saved, state = saved_bytes(work, choice.tensor), tokens * model.d_model * size
    forwards = 1 + choice.activation_checkpointing
    between_stages = 4 * state * (choice.pipeline > 1)  # both sides, on and back
    handover = (
        between_stages and between_stages / link_rate(choice.tensor * choice.data * choice.pipeline) + _HANDOVER_SECONDS
    )
    seconds, reduced, counts = [], [], []
    for layers in stages:
        encoders, decoders = stack_sizes(model, layers)
        count = rank_parameters(model, work.vocab_size, layers, choice.tensor)
        work_done = sum(flops[layers.start : layers.stop]) * tokens / max(work.lengths) / choice.tensor
        moved = _PASSES_OVER_ACTIVATIONS * tokens * (encoders * saved[0] + decoders * saved[1]) + 12 * count
        device = (work_done / rate + moved / 3 / memory_rate) * (2 + forwards)
        all_reduces = ((2 * encoders + 3 * decoders) * (1 + forwards) + decoders + 1) * (choice.tensor > 1)
        reduced.append(all_reduces * 2 * state * (1 - 1 / choice.tensor))
        device += reduced[-1] / link_rate(choice.tensor) + all_reduces * choice.tensor * _HOP_SECONDS
        host = _LAYER_HOST_SECONDS * len(layers) * (2 + forwards) / 3 * (2 if choice.zero == 3 else 1)
        seconds.append(max(device, host + all_reduces * _COLLECTIVE_HOST_SECONDS) + handover)
        counts.append(count)
    in_passes = (passes - 1) * max(seconds) + sum(seconds)

    # Gradients go in fp32, once a step under ZeRO 1 and once a pass beyond it. Weights are gathered in 16 bits.
    count = max(counts)
    per_parameter = {1: 8 + size, 2: 8 * passes + size, 3: (4 + size * (1 + forwards)) * passes}[choice.zero]
    exchanged = count * per_parameter * (1 - 1 / choice.data)
    if choice.pipeline > 1 and model.tie_embeddings:
        exchanged += 8 * work.vocab_size * model.d_model / choice.tensor
    exchanges = (1 if choice.zero == 1 else passes) * len(stages[0])
    exchange = exchanged / link_rate(choice.tensor * choice.data) + exchanges * (choice.data - 1) * _HOP_SECONDS
    own = count / choice.data
    optimizer = own * _OPTIMIZER_BYTES / memory_rate
    if choice.offload:
        optimizer = own * ((4 * passes + size) / _PCIE_BYTES_A_SECOND + 1 / _HOST_ADAM_A_SECOND)
    traffic = {"tensor": passes * max(reduced), "pipeline": passes * between_stages, "data": exchanged}
    return Speed(in_passes + exchange + optimizer + _STEP_HOST_SECONDS, 1 - passes * max(seconds) / in_passes, traffic)
