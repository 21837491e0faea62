"""The time of a step: matrix products, memory traffic, kernel launches, and the communication that they do not hide.

The constants are round figures from general experience of these GPUs. None was fitted to a run of this trainer.
"""

from typing import NamedTuple

from manyheads.launcher.planner.memory import recomputed, saved_bytes
from manyheads.launcher.planner.traffic import Traffic, rank_traffic
from manyheads.launcher.planner.workload import Choice, Hardware, Share, Workload
from manyheads.parallel.deepspeed.settings import bucket_size

_BEST_PRODUCT = 0.75  # of the datasheet's peak, for large matrices
_HALF_SPEED_WIDTH, _HALF_SPEED_TOKENS = 256, 512  # sizes at which a product reaches half of that
_BEST_BANDWIDTH = 0.75  # of memory's and of a link's
_PASSES_OVER_ACTIVATIONS = 8  # reads and writes, forward and backward, for each byte that is saved
_GRADIENT_BYTES = 12  # moved for a parameter in a pass: its 16-bit gradient out and in, and the fp32 sum in and out
_OPTIMIZER_BYTES = 46  # and in a step: 4 for the norm, 8 to scale the gradient, 28 for Adam, 6 for the working copy
_LAYER_HOST_SECONDS = 1.2e-3  # Python and launches for a layer's two passes: the floor for small micro-batches
_EAGER_LAYER = 2  # one with experts is not compiled, and costs the host as much as this many more
_STEP_HOST_SECONDS, _COLLECTIVE_HOST_SECONDS = 5e-3, 6e-5
_HOP_SECONDS = 5e-6
_PCIE_BYTES_A_SECOND, _HOST_ADAM_A_SECOND = 20e9, 3e8
_FP32_SLOWDOWN = 16


class Speed(NamedTuple):
    step_seconds: float
    bubble: float  # the part of the passes' time in which the slowest stage waits
    traffic: dict[str, float]  # bytes that the busiest rank sends in a step, by kind of parallelism
    utilisation: float  # the model's arithmetic, with no recomputation, as a share of the GPUs' peak
    starved: float  # the part of the slowest stage's pass in which its GPU waits for the host to launch kernels


class _Pass(NamedTuple):
    """One micro-batch through one rank's stages, both ways."""

    seconds: float
    device_seconds: float


def step_speed(work: Workload, choice: Choice, hardware: Hardware) -> Speed:
    passes, shares, turns = work.passes(choice), work.shares(choice), choice.virtual_stages
    traffic = [rank_traffic(work, choice, share) for share in shares]
    times = [_pass(work, choice, hardware, *rank) for rank in zip(shares, traffic, strict=True)]
    slowest, through = max(times), sum(rank.seconds for rank in times)
    # Interleaving shortens the filling and draining of a pipeline, but not one micro-batch's way through it.
    in_passes = max(
        passes * slowest.seconds + (through - slowest.seconds) / turns, through + (passes - 1) * slowest.seconds / turns
    )
    after = max(_after_passes(work, choice, hardware, *rank) for rank in zip(shares, traffic, times, strict=True))
    seconds = in_passes + after + _STEP_HOST_SECONDS

    examples = work.loss.copies * work.config.train.batch_tokens / max(work.lengths)
    flops = (2 + work.trained_share) * examples * sum(work.model.flops(*work.lengths))
    peak = hardware.gpu.teraflops * 1e12 * choice.tensor * choice.pipeline * choice.data
    busiest = {
        "tensor": max(rank.tensor for rank in traffic),
        "expert": max(rank.experts for rank in traffic),
        "pipeline": max(rank.pipeline for rank in traffic),
        "data": max(rank.gradients + rank.replicas + rank.weights for rank in traffic),
    }
    bubble, starved = 1 - passes * slowest.seconds / in_passes, 1 - slowest.device_seconds / slowest.seconds
    return Speed(seconds, bubble, busiest, flops / seconds / peak, starved)


def _pass(work: Workload, choice: Choice, hardware: Hardware, share: Share, traffic: Traffic) -> _Pass:
    model, tokens, passes = work.config.model, work.pass_tokens(choice), work.passes(choice)
    by_layer, again = work.model.flops(*work.lengths), len(recomputed(work, choice, share)) / max(len(share.kinds), 1)
    flops = sum(sum(by_layer[layers.start : layers.stop]) for layers in share.stages) * tokens / max(work.lengths)
    rows = tokens * model.experts_per_token / max(model.experts, 1)  # of each expert, from each data rank
    routed = 2 * rows * share.experts
    products = (flops / choice.tensor - routed) / _product_rate(work, hardware, model.d_ff / choice.tensor, tokens)
    products += routed / _product_rate(work, hardware, model.d_ff, rows * choice.expert)
    if work.teacher and share.ends(model):  # a forward pass, which is a third of the work
        taught = sum(work.teacher.flops(*work.lengths)) * tokens / max(work.lengths) / choice.tensor
        products += taught / 3 / _product_rate(work, hardware, model.d_ff / choice.tensor, tokens)
    saved = saved_bytes(work, choice.tensor, choice.sequence)
    moved = _PASSES_OVER_ACTIVATIONS * tokens * sum(saved[kind] * count for kind, count in share.counts.items())
    device = (1 + again / 3) * ((2 + work.trained_share) * products + moved / _memory_rate(hardware))
    device += _GRADIENT_BYTES * work.trained_share * share.held(choice) / _memory_rate(hardware)

    decoders = sum(kind.is_decoder * count for kind, count in share.counts.items())
    all_reduces = (2 * len(share.kinds) + decoders) * (2 + again) + decoders + 1 if choice.tensor > 1 else 0
    device += traffic.tensor / passes / _link_rate(hardware, choice.tensor) + all_reduces * choice.tensor * _HOP_SECONDS
    device += traffic.experts / passes / _link_rate(hardware, choice.tensor * choice.expert)
    device += 2 * traffic.pipeline / passes / _link_rate(hardware, choice.tensor * choice.data * choice.pipeline)
    layers = sum(map(len, share.stages)) + _EAGER_LAYER * share.expert_layers
    host = _LAYER_HOST_SECONDS * layers * (1 + again / 3) * (2 if choice.zero == 3 else 1)
    return _Pass(max(device, host + all_reduces * (2 if choice.sequence else 1) * _COLLECTIVE_HOST_SECONDS), device)


def _after_passes(
    work: Workload, choice: Choice, hardware: Hardware, share: Share, traffic: Traffic, one_pass: _Pass
) -> float:
    """The optimizer, and what is left of the data ranks' exchanges once the passes are over."""
    passes, count, own = work.passes(choice), share.held(choice), share.owned(choice)
    bucket = bucket_size(work.config.model, choice.tensor)
    rate = _link_rate(hardware, choice.tensor * choice.shards)
    latency = -(-count // bucket) * (choice.shards - 1) * _HOP_SECONDS  # of sending each bucket once
    reductions = 1 if choice.zero == 1 else passes
    reducing = traffic.gradients / reductions / rate + latency
    gathering = traffic.weights / rate + latency * (2 * passes if choice.zero == 3 else 1)

    # The last bucket and the embeddings fill only as the backward pass ends, so nothing hides them.
    last = reducing * min((bucket + sum(share.vocabularies.values())) / count, 1)
    if choice.zero == 3:  # weights are fetched ahead of their use, through both passes
        exposed = passes * max(reducing + gathering / passes - one_pass.seconds, last)
    else:
        exposed = reductions * max(reducing - one_pass.seconds * 2 / 3, last) + gathering
    exposed += traffic.replicas / _link_rate(hardware, choice.tensor * choice.data)
    width, whole = work.config.model.d_model, max(own * work.whole_share, work.largest_whole)
    exposed += whole * work.rule.optimizer.flops(width) / _product_rate(work, hardware, width, width)
    own *= work.trained_share
    if choice.offload:
        copied = 4 * (2 * reductions - 1) + 4  # the sum of the gradients to and fro, and the fp32 weights back
        return exposed + own * (copied / _PCIE_BYTES_A_SECOND + 1 / _HOST_ADAM_A_SECOND)
    return exposed + own * _OPTIMIZER_BYTES / _memory_rate(hardware)


def _product_rate(work: Workload, hardware: Hardware, features: float, tokens: float) -> float:
    """In 16 bits even under `train.fp8`, whose gain has not been measured."""
    width = min(work.config.model.d_model, features)
    rate = hardware.gpu.teraflops * 1e12 * _BEST_PRODUCT / (_FP32_SLOWDOWN if work.number_bytes == 4 else 1)
    return rate * width / (width + _HALF_SPEED_WIDTH) * tokens / (tokens + _HALF_SPEED_TOKENS)


def _memory_rate(hardware: Hardware) -> float:
    return hardware.gpu.memory_bandwidth * 1e9 * _BEST_BANDWIDTH


def _link_rate(hardware: Hardware, span: int) -> float:
    """For a group whose ranks lie within `span` neighbours."""
    bandwidth = hardware.gpu.link_bandwidth if span <= hardware.gpus_per_node else hardware.network_bandwidth
    return bandwidth * 1e9 * _BEST_BANDWIDTH
