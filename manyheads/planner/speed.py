"""The time of a step: matrix products, memory traffic, kernel launches, and the communication that they do not hide.

What the hardware achieves is in `rates.py`. The constants here count the trainer's own work.
"""

from typing import NamedTuple

from manyheads.backends.gpus import GRAPH_MEMORY_FACTOR, capture_obstacle
from manyheads.parallel.deepspeed.settings import bucket_size, zero_stage
from manyheads.planner.candidate import Candidate
from manyheads.planner.hardware import Hardware
from manyheads.planner.memory import offloaded_bytes, peak_memory, recomputed, saved_bytes
from manyheads.planner.rates import Rates
from manyheads.planner.shares import Share
from manyheads.planner.traffic import Traffic, rank_traffic
from manyheads.planner.workload import Workload

_PASSES_OVER_ACTIVATIONS = 8  # reads and writes, forward and backward, for each byte that is saved
_GRADIENT_BYTES = 12  # moved for a parameter in a pass: its 16-bit gradient out and in, and the fp32 sum in and out
_OPTIMIZER_BYTES = 46  # and in a step: 4 for the norm, 8 to scale the gradient, 28 for Adam, 6 for the working copy
_EAGER_LAYER = 2  # one with experts is not compiled, and costs the host as much as this many more
_UNFUSED = 2  # assumed: layers that are not compiled move this many times the bytes
_ZERO_BUBBLE = 0.45  # of the plain bubble. It would be a third if weights' gradients were half of a backward pass
_REPLAYED_LAUNCHES = 0.1  # of an eager pass's: see `benchmarks/launches.py`


class Speed(NamedTuple):
    """The estimated time of one step, and the figures that explain it."""

    step_seconds: float
    bubble: float  # the part of the passes' time in which the slowest stage waits
    traffic: dict[str, float]  # bytes that the busiest rank sends in a step, by kind of parallelism
    utilisation: float  # the model's arithmetic, with no recomputation, as a share of the GPUs' peak
    starved: float  # the part of the slowest stage's pass in which its GPU waits for the host to launch kernels


class _Pass(NamedTuple):
    """The time of one micro-batch through one rank's stages, forward and backward."""

    seconds: float
    device_seconds: float


def step_speed(workload: Workload, candidate: Candidate, hardware: Hardware) -> Speed:
    """Estimate one step of training with this layout."""
    passes = workload.passes(candidate)
    shares = workload.distinct_shares(candidate)
    traffic = [rank_traffic(workload, candidate, share) for share in shares]
    replays = _can_capture(workload, candidate) and _has_room_for_graphs(workload, candidate, hardware)
    times = [
        _pass(workload, candidate, hardware, share, sent, replays) for share, sent in zip(shares, traffic, strict=True)
    ]
    slowest = max(times)
    through = sum(time.seconds * ranks for time, ranks in zip(times, shares.values(), strict=True))
    # Interleaving shortens the filling and draining of a pipeline, but not one micro-batch's way through it.
    in_passes = max(
        passes * slowest.seconds + (through - slowest.seconds) * _bubble_share(candidate),
        through * (2 / 3 if candidate.zero_bubble else 1) + (passes - 1) * slowest.seconds / candidate.virtual_stages,
    )
    after = max(
        _after_passes(workload, candidate, hardware, share, sent, time)
        for share, sent, time in zip(shares, traffic, times, strict=True)
    )
    seconds = in_passes + after + hardware.rates.step_host_seconds

    peak = hardware.gpu.teraflops * 1e12 * candidate.gpus
    busiest = {
        "tensor": max(rank.tensor for rank in traffic),
        "context": max(rank.context for rank in traffic),
        "expert": max(rank.experts for rank in traffic),
        "pipeline": max(rank.pipeline for rank in traffic),
        "data": max(rank.gradients + rank.replicas + rank.weights for rank in traffic),
    }
    bubble = 1 - passes * slowest.seconds / in_passes
    starved = 1 - slowest.device_seconds / slowest.seconds
    return Speed(seconds, bubble, busiest, workload.step_flops / seconds / peak, starved)


def _bubble_share(candidate: Candidate) -> float:
    """Return the part of the plain schedule's idle time that this candidate's schedule leaves."""
    return (_ZERO_BUBBLE if candidate.zero_bubble else 1) / candidate.virtual_stages


def least_step_seconds(workload: Workload, candidate: Candidate, hardware: Hardware) -> float:
    """Return a lower bound on the seconds of a step, however this candidate saves memory.

    It takes a pipeline's ranks to share the work evenly, so it needs only one estimate for all of them.
    """
    whole = candidate._replace(pipeline=1, virtual_stages=1, cuts=None, offload=False)
    whole = whole._replace(activation_checkpointing=False, activation_gib=None, activation_offload=False)
    (share,) = workload.shares(whole)
    traffic = rank_traffic(workload, whole, share)
    one_pass = _pass(workload, whole, hardware, share, traffic, _can_capture(workload, whole))
    passes = workload.passes(candidate) + (candidate.pipeline - 1) * _bubble_share(candidate)
    all_ranks = passes * one_pass.seconds + _after_passes(workload, whole, hardware, share, traffic, one_pass)
    return all_ranks / candidate.pipeline + hardware.rates.step_host_seconds


def least_gpu_seconds(workload: Workload, hardware: Hardware) -> float:
    """Return a bound that no layout beats on a step's time times its GPUs: the passes, with no waiting or exchange."""
    whole = Candidate(tensor=1, pipeline=1, data=1, zero=1)
    (share,) = workload.shares(whole)
    tokens = workload.copies * workload.step_tokens
    products = workload.step_flops / _product_rate(workload, hardware, workload.spec.d_ff, tokens)
    return products + _activation_seconds(workload, whole, hardware, share, tokens)


def _can_capture(workload: Workload, candidate: Candidate) -> bool:
    """Return whether the settings let passes be replayed from CUDA graphs."""
    if candidate.context > 1 or candidate.zero_bubble or candidate.activation_offload:
        return False
    return workload.config.train.graphs and workload.has_flash and not capture_obstacle(workload.config, candidate.zero)


def _has_room_for_graphs(workload: Workload, candidate: Candidate, hardware: Hardware) -> bool:
    """Return whether the fullest GPU still fits with the extra memory that CUDA graphs take."""
    memory = peak_memory(workload, candidate)
    passing = memory.gradients + memory.activations
    return memory.weights + memory.optimizer + GRAPH_MEMORY_FACTOR * passing <= hardware.usable_bytes


def _pass(
    workload: Workload, candidate: Candidate, hardware: Hardware, share: Share, traffic: Traffic, replays: bool
) -> _Pass:
    """Estimate the time of one pass of a rank. `replays` says whether it is replayed from a CUDA graph.

    The host queues work ahead of the device, so the slower of them sets the time.
    """
    model = workload.spec
    tokens = workload.pass_tokens(candidate)
    passes = workload.passes(candidate)
    recomputed_share = len(recomputed(workload, candidate, share)) / max(len(share.kinds), 1)
    by_layer = workload.model.flops(*workload.stored_lengths)
    flops = sum(sum(by_layer[layers.start : layers.stop]) for layers in share.stages) * tokens / max(workload.lengths)
    dense_rate = _product_rate(workload, hardware, model.d_ff / candidate.tensor, tokens)
    rows = tokens * model.experts_per_token / max(model.experts, 1)  # of each expert, from each data rank
    routed = 2 * rows * share.experts
    products = (flops / candidate.tensor - routed) / dense_rate
    products += routed / _product_rate(workload, hardware, model.d_ff, rows * candidate.expert)
    if workload.teacher and share.is_last:  # a forward pass, which is a third of the work
        taught = (
            sum(workload.teacher.flops(*workload.stored_lengths)) * tokens / max(workload.lengths) / candidate.tensor
        )
        products += taught / 3 / dense_rate
    is_eager = candidate.context > 1 or candidate.zero_bubble
    moving = _activation_seconds(workload, candidate, hardware, share, tokens) * (_UNFUSED if is_eager else 1)
    device = (1 + recomputed_share / 3) * ((2 + workload.trained_share) * products + moving)
    device += _GRADIENT_BYTES * workload.trained_share * share.held(candidate) / _memory_rate(hardware)

    decoders = sum(count for kind, count in share.counts.items() if kind.is_decoder)
    all_reduces: float = 0
    if candidate.tensor > 1:
        all_reduces = (2 * len(share.kinds) + decoders) * (2 + recomputed_share) + decoders + 1
    device += traffic.tensor / passes / _link_rate(hardware, candidate.tensor)
    device += all_reduces * candidate.tensor * hardware.rates.hop_seconds
    device += traffic.experts / passes / _link_rate(hardware, candidate.tensor * candidate.expert)
    device += 2 * traffic.pipeline / passes / _link_rate(hardware, candidate.gpus)
    device += traffic.context / passes / _link_rate(hardware, candidate.tensor * candidate.context)
    copying = offloaded_bytes(workload, candidate, share) / hardware.rates.pcie_bytes_per_second  # each way
    device = max(device / 3, copying) + max(device * 2 / 3, copying)
    host = _host_seconds(candidate, hardware.rates, share, recomputed_share, all_reduces)
    return _Pass(max(device, _REPLAYED_LAUNCHES * host if replays else host), device)


def _host_seconds(
    candidate: Candidate, rates: Rates, share: Share, recomputed_share: float, all_reduces: float
) -> float:
    """Return the host's time to launch one pass of a rank, which recomputes this share of its layers."""
    layers = sum(map(len, share.stages))
    seconds = rates.layer_host_seconds * (layers + _EAGER_LAYER * share.expert_layers) * (1 + recomputed_share / 3)
    if candidate.context > 1 or candidate.zero_bubble:
        seconds *= 1 + _EAGER_LAYER
    if zero_stage(candidate.zero, candidate.gradient_ranks) == 3:
        seconds *= 2  # its hooks gather and release each layer's weights
        seconds += rates.shard_host_seconds * candidate.shards * layers
    collectives = 2 * all_reduces if candidate.sequence else all_reduces
    return seconds + collectives * rates.collective_host_seconds


def _activation_seconds(
    workload: Workload, candidate: Candidate, hardware: Hardware, share: Share, tokens: float
) -> float:
    """Return the time in which a rank's layers read and write the activations of this many tokens."""
    saved = saved_bytes(workload, candidate)
    moved = _PASSES_OVER_ACTIVATIONS * tokens * sum(saved[kind] * count for kind, count in share.counts.items())
    return moved / _memory_rate(hardware)


def _after_passes(
    workload: Workload, candidate: Candidate, hardware: Hardware, share: Share, traffic: Traffic, one_pass: _Pass
) -> float:
    """Return the time of the optimizer, and of what is left of the data ranks' exchanges once the passes are over."""
    rates = hardware.rates
    passes = workload.passes(candidate)
    count = share.held(candidate)
    owned = share.owned(candidate)
    bucket = bucket_size(workload.spec, candidate.tensor)
    rate = _link_rate(hardware, candidate.tensor * candidate.shards)
    buckets = -(-count // bucket)  # rounded up
    latency = buckets * (candidate.shards - 1) * rates.hop_seconds  # of sending each bucket once
    reductions = 1 if candidate.zero == 1 else passes
    reducing = traffic.gradients / reductions / rate + latency
    gathering = traffic.weights / rate + latency * (2 * passes if candidate.zero == 3 else 1)

    # The last bucket and the embeddings fill only as the backward pass ends, so nothing hides them.
    # The next forward pass needs their weights first, and hides the gather of the others.
    unhidden = min((bucket + sum(share.vocabularies.values())) / count, 1)
    last = reducing * unhidden
    if candidate.zero == 3:  # weights are fetched ahead of their use, through both passes
        exposed = passes * max(reducing + gathering / passes - one_pass.seconds, last)
    else:
        exposed = reductions * max(reducing - one_pass.seconds * 2 / 3, last)
        exposed += max(gathering - one_pass.seconds / 3, gathering * unhidden)
    exposed += traffic.replicas / _link_rate(hardware, candidate.tensor * candidate.gradient_ranks)
    width = workload.spec.d_model
    whole = max(owned * workload.whole_share, workload.largest_whole)
    exposed += whole * workload.rule.optimizer.flops(width) / _product_rate(workload, hardware, width, width)
    owned *= workload.trained_share
    if candidate.offload:
        copied = 4 * (2 * reductions - 1) + 4  # the sum of the gradients to and fro, and the fp32 weights back
        return exposed + owned * (copied / rates.pcie_bytes_per_second + 1 / rates.host_adam_per_second)
    return exposed + owned * _OPTIMIZER_BYTES / _memory_rate(hardware)


def _product_rate(workload: Workload, hardware: Hardware, features: float, tokens: float) -> float:
    """Return a product's FLOPs a second. They are those of 16 bits under `train.fp8`, whose gain is not measured."""
    rates = hardware.rates
    width = min(workload.spec.d_model, features)
    rate = hardware.gpu.teraflops * 1e12 * rates.product_share
    if workload.number_bytes == 4:
        rate /= rates.fp32_slowdown
    return rate * width / (width + rates.half_speed_width) * tokens / (tokens + rates.half_speed_tokens)


def _memory_rate(hardware: Hardware) -> float:
    """Return the bytes a second that a GPU moves to and from its own memory in practice."""
    return hardware.gpu.memory_bandwidth * 1e9 * hardware.rates.memory_share


def _link_rate(hardware: Hardware, span: int) -> float:
    """Return the bytes a second that a rank sends within a group whose ranks lie among `span` neighbours."""
    if span <= hardware.gpus_per_node:
        return hardware.gpu.link_bandwidth * 1e9 * hardware.rates.link_share
    return hardware.network_bandwidth * 1e9 * hardware.rates.network_share
