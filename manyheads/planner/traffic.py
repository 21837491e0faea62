"""The bytes that a rank sends in a step. A test holds them to what the engine's collectives carry."""

import math
from collections import Counter
from typing import NamedTuple

from manyheads.parallel.deepspeed.settings import gathered_size, zero_stage
from manyheads.planner.candidate import Candidate
from manyheads.planner.memory import recomputed
from manyheads.planner.shares import Share
from manyheads.planner.workload import Workload


class Traffic(NamedTuple):
    """The bytes that one rank sends in a step, by what they are for."""

    tensor: float
    context: float
    experts: float
    pipeline: float
    gradients: float  # reduce-scattered over the data ranks in fp32, and summed between stages that share a matrix
    replicas: float  # gradients again, summed once a step under hybrid sharding
    weights: float  # gathered from the data ranks, in the working type; and whole matrices, to their owners and back


def rank_traffic(workload: Workload, candidate: Candidate, share: Share) -> Traffic:
    """Estimate the bytes that a rank with this share of the model sends in a step.

    Round a ring of n ranks, a reduce-scatter or a gather sends (n - 1) / n of a tensor. An all-reduce is both.
    """
    tokens = workload.passes(candidate) * workload.pass_tokens(candidate) / max(workload.lengths)
    # The bytes of each side's states, over all the passes.
    source, target = (tokens * length * workload.spec.d_model * workload.number_bytes for length in workload.lengths)
    tensor, experts = _within_layers(workload, candidate, share, source, target)
    return Traffic(
        tensor=tensor,
        context=_around_attention(workload, candidate, share, source, target),
        experts=experts,
        pipeline=sum(source * of_source + target * of_target for of_source, of_target in share.crossings),
        gradients=_gradient_bytes(workload, candidate, share),
        replicas=2
        * 4
        * workload.trained_share
        * share.owned(candidate)
        * (1 - candidate.shards / candidate.gradient_ranks),
        weights=_weight_bytes(workload, candidate, share),
    )


def _within_layers(
    workload: Workload, candidate: Candidate, share: Share, source: float, target: float
) -> tuple[float, float]:
    """Return the bytes sent to the other tensor ranks, and to and from experts, given those of each side's states."""
    model = workload.spec
    recomputed_counts = Counter(share.kinds[layer] for layer in recomputed(workload, candidate, share))
    round_the_ring = 2 * sum(source if role == "source" else target for role in share.roles)
    routed = 0.0
    for kind, count in share.counts.items():
        states = target if kind.is_decoder else source
        again = recomputed_counts[kind]
        has_cross_attention = kind.is_decoder and model.encoder_layers > 0
        split_sublayers = 2 if has_cross_attention else 1
        if not kind.has_experts or model.shared_experts > 0:
            split_sublayers += 1
        # Sequence parallelism gathers a sublayer's input once more, and has the tokens divided as experts need them.
        round_the_ring += states * split_sublayers * ((5 if candidate.sequence else 4) * count + 2 * again)
        if has_cross_attention:
            round_the_ring += 2 * source * count
        if kind.has_experts:
            if not candidate.sequence:
                round_the_ring += states * (2 * count + again)
            routed += states * model.experts_per_token / candidate.tensor * (4 * count + 2 * again)
    if candidate.sequence:  # a stage hands on all the tokens
        for sizes in share.stack_sizes:
            round_the_ring += 2 * sum(side for side, layers in zip((source, target), sizes, strict=False) if layers)
    return round_the_ring * (1 - 1 / candidate.tensor), routed * (1 - 1 / (candidate.tensor * candidate.expert))


def _around_attention(workload: Workload, candidate: Candidate, share: Share, source: float, target: float) -> float:
    """Return the bytes sent to the other context ranks, given those of each side's states."""
    if candidate.context == 1:
        return 0
    model = workload.spec
    head = (model.key_size + model.value_size) / model.d_model
    of_queries = head * model.heads / candidate.tensor  # with what attention gives back
    of_keys = head * math.lcm(model.key_heads // candidate.tensor, candidate.context)  # with their values
    again = Counter(share.kinds[layer] for layer in recomputed(workload, candidate, share))
    sent = 0.0
    for kind, count in share.counts.items():
        one_way = (target if kind.is_decoder else source) * (of_queries + of_keys)
        if kind.is_decoder and model.encoder_layers:
            one_way += target * of_queries + source * of_keys
        sent += one_way * (2 * count + again[kind])
    return sent * (1 - 1 / candidate.context)


def _gradient_bytes(workload: Workload, candidate: Candidate, share: Share) -> float:
    """Return the bytes of gradients sent to the other data ranks, and to stages that share a vocabulary matrix."""
    owned_elsewhere = share.held(candidate) - share.owned(candidate)
    reductions = 1 if zero_stage(candidate.zero, candidate.gradient_ranks) == 1 else workload.passes(candidate)
    sent = 4 * owned_elsewhere * reductions
    sent += sum(
        2 * 4 * count / candidate.gradient_ranks * (1 - 1 / share.holders[name])
        for name, count in share.vocabularies.items()
    )
    return sent * workload.trained_share


def _weight_bytes(workload: Workload, candidate: Candidate, share: Share) -> float:
    """Return the bytes sent to gather sharded weights, and to bring whole matrices to their owners and back."""
    model = workload.spec
    owned_elsewhere = share.held(candidate) - share.owned(candidate)
    gathered = owned_elsewhere * workload.trained_share
    if zero_stage(candidate.zero, candidate.gradient_ranks) == 3:
        # It gathers at each use, in each direction; but what was used last going forward is still there coming back.
        matrices = share.vocabularies
        repeats = sum(matrices[f"embeddings.{model.matrix_of(role)}"] for role in share.roles) - sum(matrices.values())
        kept = gathered_size(model, candidate.tensor) + matrices[f"embeddings.{model.matrix_of('output')}"]
        other_shards = 1 - 1 / candidate.shards
        in_a_pass = max(2 * owned_elsewhere + (2 * repeats - kept) * other_shards, owned_elsewhere)
        gathered = workload.passes(candidate) * in_a_pass
    return workload.number_bytes * gathered + _whole_matrix_bytes(workload, candidate, share)


def _whole_matrix_bytes(workload: Workload, candidate: Candidate, share: Share) -> float:
    """Return the bytes of gradients sent to the owners of whole matrices, and of the directions sent back.

    Only a matrix that lies on several ranks travels. Tensor ranks divide each dense matrix, and no expert's.
    """
    whole = share.owned(candidate) * workload.whole_share
    experts = min(share.experts / candidate.shards, whole)
    dense = whole - experts
    expert_shards = candidate.shards // candidate.expert
    if zero_stage(candidate.zero, candidate.gradient_ranks) == 3:  # it cuts each parameter, such as a layer's experts
        experts_a_shard = workload.spec.experts / candidate.tensor / candidate.shards
        experts *= 0 if experts_a_shard.is_integer() else min(1 / experts_a_shard, 1)
    else:  # they cut one flat tensor, so only the matrices at a shard's two ends are divided
        experts = min(experts, workload.largest_whole)
        if candidate.tensor == 1:
            dense = min(dense, workload.largest_whole)
    sent = dense * (1 - 1 / (candidate.shards * candidate.tensor)) + experts * (1 - 1 / expert_shards)
    return 2 * 4 * sent
