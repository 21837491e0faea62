"""The bytes that a rank sends in a step. A test holds them to what the engine's collectives carry."""

from collections import Counter
from itertools import compress
from typing import NamedTuple

from manyheads.parallel.deepspeed.settings import gathered_size, zero_stage
from manyheads.planner.memory import recomputed
from manyheads.planner.workload import Candidate, Share, Workload


class Traffic(NamedTuple):
    tensor: float
    experts: float
    pipeline: float
    gradients: float  # reduce-scattered over the data ranks in fp32, and summed between stages that share a matrix
    replicas: float  # gradients again, summed once a step under hybrid sharding
    weights: float  # gathered from the data ranks, in the working type; and whole matrices, to their owners and back


def rank_traffic(work: Workload, choice: Candidate, share: Share) -> Traffic:
    """Round a ring of n ranks, a reduce-scatter or a gather sends (n - 1) / n of a tensor. An all-reduce is both."""
    model, size, passes = work.spec, work.number_bytes, work.passes(choice)
    tokens = passes * work.pass_tokens(choice) / max(work.lengths)
    source, target = (tokens * length * model.d_model * size for length in work.lengths)  # a side's states
    again = Counter(share.kinds[layer] for layer in recomputed(work, choice, share))
    roles = share.roles

    rounds, routed = 2 * sum(source if role == "source" else target for role in roles), 0.0
    for kind, count in share.counts.items():
        states, has_cross = target if kind.is_decoder else source, kind.is_decoder and model.encoder_layers > 0
        split = 1 + has_cross + (not kind.has_experts or model.shared_experts > 0)
        # Sequence parallelism gathers a sublayer's input once more, and has the tokens divided as experts need them.
        rounds += states * split * ((5 if choice.sequence else 4) * count + 2 * again[kind])
        rounds += 2 * source * count * has_cross
        if kind.has_experts:
            rounds += 0 if choice.sequence else states * (2 * count + again[kind])
            routed += states * model.experts_per_token / choice.tensor * (4 * count + 2 * again[kind])
    for sizes in share.stack_sizes if choice.sequence else ():  # a stage hands on all the tokens
        rounds += 2 * sum(compress((source, target), sizes))
    handed = sum(source * first + target * second for first, second in share.crossings)

    zero, others, matrices = zero_stage(choice.zero, choice.data), 1 - 1 / choice.shards, share.vocabularies
    elsewhere = share.held(choice) - share.owned(choice)
    gradients = 4 * elsewhere * (1 if zero == 1 else passes)
    gradients += sum(2 * 4 * count / choice.data * (1 - 1 / share.holders[name]) for name, count in matrices.items())
    gathered = elsewhere * work.trained_share
    if zero == 3:  # at each use, in each direction; but what was used last going forward is still there coming back
        repeats = sum(matrices[f"embeddings.{model.matrix_of(role)}"] for role in roles) - sum(matrices.values())
        kept = gathered_size(model, choice.tensor) + matrices[f"embeddings.{model.matrix_of('output')}"]
        gathered = passes * max(2 * elsewhere + (2 * repeats - kept) * others, elsewhere)
    others_of_all = 1 - 1 / (choice.shards * choice.tensor)  # at most: a matrix that is on one rank stays there
    return Traffic(
        rounds * (1 - 1 / choice.tensor),
        routed * (1 - 1 / (choice.tensor * choice.expert)),
        handed,
        gradients * work.trained_share,
        2 * 4 * work.trained_share * share.owned(choice) * (1 - choice.shards / choice.data),
        size * gathered + (2 * 4 * share.owned(choice) * work.whole_share * others_of_all),
    )
