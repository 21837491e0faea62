"""The peak of tensors on a rank's device, by part. It follows what our layers save and what ZeRO allocates."""

from bisect import bisect_left
from functools import cache
from typing import NamedTuple

from manyheads.backends.gpus import CPU_LOSS_CHUNK_LOGITS, LOSS_CHUNK_LOGITS, LOSS_CHUNK_TOKENS
from manyheads.model.attention.sparse import keys_seen
from manyheads.parallel.deepspeed.settings import bucket_size, gathered_size, zero_stage
from manyheads.parallel.interleaving import warm_up_passes
from manyheads.planner.workload import Candidate, LayerKind, Share, Workload

_PADDING = 1.15  # slots for each token, where attention needs rows
_MATRIX_COPIES = 4  # of one that is updated whole: as it arrives, in order, its state, and the products made of it
_DIVERGENCE_BYTES = 16  # for each logit


class Memory(NamedTuple):
    weights: float
    gradients: float  # with the buffers that reduce them
    optimizer: float
    activations: float  # or the optimizer's scratch space, which takes their place, if that is larger


@cache
def saved_bytes(work: Workload, tensor: int, sequence: bool) -> dict[LayerKind, float]:
    """What a layer keeps for the backward pass, for each token of the longer side.

    A user's sublayer is taken to keep what the built-in one does.
    """
    model, size = work.spec, work.number_bytes
    source, target = (length / max(work.lengths) for length in work.lengths)
    # Outside CUDA, RMSNorm is not one kernel: it works in fp32 and keeps its input and its result.
    rms = size if work.on_gpu else 8
    mask = (1 if work.on_gpu else 1 / 8) if model.dropout else 0
    sublayer = model.d_model * ((rms if model.norm_type == "rms" else size) + size + mask) / (tensor if sequence else 1)
    dense = size * model.d_ff / tensor * {"relu": 1, "swiglu": 4, "geglu": 4}.get(model.activation, 2)
    # A row for each of a token's experts, on its way in and out; and the router's probabilities.
    routed = (model.experts_per_token * 2 * size * model.d_model + 4 * model.experts) / tensor
    experts = routed + (model.experts_per_token + model.shared_experts) * dense

    keys, values = (model.heads * width / tensor for width in (model.key_size, model.value_size))
    padding = 1 if work.has_flash else _PADDING
    grouped = model.key_heads / model.heads  # keys and values are repeated for the kernel, beside their projection
    per_query = size * padding * (keys + values) + (rms * keys if model.qk_norm else 0)
    per_key = size * padding * (keys + values) + (rms * keys * grouped if model.qk_norm else 0)
    per_key += size * values * grouped if grouped < 1 else 0
    per_query += 0 if work.has_flash else size * values
    is_rotated = work.has_flash and work.positions_act_on == "queries_and_keys" and not model.qk_norm
    rotated = 2 * size * keys if is_rotated else 0
    longest = max(work.lengths)

    def attention_weights(window: int | None) -> float:
        if work.positions_act_on != "scores" and not model.attention_dropout:  # then they never exist
            return 0
        return 4 * padding * model.heads / tensor * 2 * keys_seen(model, window, longest, not model.encoder_layers)

    saved: dict[LayerKind, float] = {}
    for kind in work.layer_kinds:
        seen = keys_seen(model, kind.window, longest, causal=not model.encoder_layers)
        copies = seen / model.block_size if seen < longest and not work.has_flash else 1  # in sparse tiles
        queries = per_query + attention_weights(kind.window)
        layer = 2 * sublayer + (experts if kind.has_experts else dense) + queries + copies * per_key + rotated
        cross = target * (sublayer + queries) + source * per_key if source else 0
        saved[kind] = target * layer + cross if kind.is_decoder else source * layer
    return saved


def peak_memory(work: Workload, choice: Candidate) -> Memory:
    """On the rank where it is largest."""
    return max((rank_memory(work, choice, share) for share in work.distinct_shares(choice)), key=sum)


def recomputed(work: Workload, choice: Candidate, share: Share) -> list[int]:
    """For `activation_gib`, the fewest layers that keep within it, or else all. Those that keep most go first."""
    if not choice.activation_gib:
        return list(share.kinds) if choice.activation_checkpointing else []
    saved = saved_bytes(work, choice.tensor, choice.sequence)
    layers = sorted(share.kinds, key=lambda layer: -saved[share.kinds[layer]])
    budget = choice.activation_gib * 2**30

    def fits(count: int) -> bool:
        return _activations(work, choice, share, layers[:count]) <= budget

    if fits(0):
        return []
    # The first recomputed layer needs room to run again. From there on, each further one lowers the peak.
    return layers[: bisect_left(range(len(layers)), True, lo=1, key=fits)]


def rank_memory(work: Workload, choice: Candidate, share: Share) -> Memory:
    model, size, count = work.spec, work.number_bytes, share.held(choice)
    own = 0 if choice.offload and work.on_gpu else share.owned(choice)
    zero, bucket = zero_stage(choice.zero, choice.data), bucket_size(model, choice.tensor)
    largest, activations = (
        _largest_matrix(work, choice, share),
        _activations(work, choice, share, recomputed(work, choice, share)),
    )
    activations = max(activations, _MATRIX_COPIES * 4 * work.largest_whole)
    trained = work.trained_share  # the others have neither gradients nor an fp32 copy
    teacher = work.teacher.parameter_count(None, choice.tensor) if work.teacher and share.is_last else 0
    if zero == 3:  # a shard; and what is gathered or on its way: the vocabulary, a layer, and those fetched ahead
        layer = _layer_size(work, choice, share) + gathered_size(model, choice.tensor)
        return Memory(
            size * (share.owned(choice) + max(share.vocabularies.values(), default=0) + min(layer, count) + teacher),
            4 * trained * own + 3 * 4 * bucket,
            (4 * trained + work.optimizer_bytes) * own,
            activations,
        )
    if zero == 2:  # a shard, and the buckets that are filling or on their way
        gradients = 4 * trained * own + 4 * min(2 * bucket + largest, trained * count)
    else:
        gradients = 4 * trained * count
        if work.passes(choice) == 1:  # the gradients appear only as the activations go
            activations = max(activations - gradients, 2 * size * largest)
    master = 0 if size == 4 else 4 * trained  # fp32 needs no second copy
    return Memory(size * (count + teacher), gradients, (master + work.optimizer_bytes) * own, activations)


def _layer_size(work: Workload, choice: Candidate, share: Share) -> float:
    """Of the largest, which ZeRO 3 gathers whole."""
    last_of_each_kind = [range(layer, layer + 1) for layer in {kind: n for n, kind in share.kinds.items()}.values()]
    return max(
        work.model.parameter_count(layer, choice.tensor)
        - work.model.expert_count(layer, choice.tensor) * (1 - 1 / choice.expert)
        for layer in last_of_each_kind
    )


def _largest_matrix(work: Workload, choice: Candidate, share: Share) -> float:
    """Of those that may be larger than a bucket: a vocabulary's, or the first matrix of all of a layer's experts."""
    experts = share.experts / max(share.expert_layers, 1) / choice.expert
    return max([*share.vocabularies.values(), experts * (2 / 3 if work.spec.is_gated else 1 / 2)])


def _activations(work: Workload, choice: Candidate, share: Share, recomputed: list[int]) -> float:
    model, size, tokens = work.spec, work.number_bytes, work.pass_tokens(choice)
    saved, virtual_stages = saved_bytes(work, choice.tensor, choice.sequence), choice.virtual_stages
    inputs = size * model.d_model / (choice.tensor if choice.sequence else 1)
    kept = sum(saved[kind] * count for kind, count in share.counts.items())
    kept -= sum(saved[share.kinds[layer]] - inputs for layer in recomputed)
    if not work.layer_class.keeps_activations:  # but for the streams at each stage's end, in fp64
        kept = 8 * work.layer_class.streams * model.d_model * virtual_stages
    kept += size * model.d_model * (6 if choice.pipeline > 1 else 2) * virtual_stages  # what enters and leaves a stage
    ahead = (
        warm_up_passes(share.rank, choice.pipeline, virtual_stages) + 1
        if virtual_stages > 1
        else choice.pipeline - share.rank
    )
    in_flight = min(work.passes(choice), ahead / virtual_stages)
    largest = max((saved[kind] for kind in share.counts), default=0)
    again = 1.5 if recomputed or not work.layer_class.keeps_activations else 0.5
    backward = tokens * largest * again + 2 * size * _largest_matrix(work, choice, share)
    loss = 0.0
    if share.is_last:
        rows = work.vocab_size / choice.tensor
        chunk = min(
            tokens, max((LOSS_CHUNK_LOGITS if work.on_gpu else CPU_LOSS_CHUNK_LOGITS) / rows, LOSS_CHUNK_TOKENS)
        )
        loss = chunk * rows * (8 if work.on_gpu else size) + (4 + size) * max(share.vocabularies.values())
        loss += chunk * rows * _DIVERGENCE_BYTES * (work.loss.copies > 1 or work.teacher is not None)
    return tokens * kept * in_flight + max(backward, loss)
