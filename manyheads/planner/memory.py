"""The peak of tensors on a rank's device, by part. It follows what our layers save and what ZeRO allocates."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from manyheads.backends.gpus import CPU_LOSS_CHUNK_LOGITS, LOSS_CHUNK_LOGITS, LOSS_CHUNK_TOKENS
from manyheads.model.attention.sparse import keys_seen
from manyheads.parallel.deepspeed.settings import bucket_size, gathered_size, zero_stage
from manyheads.planner.candidate import Candidate
from manyheads.planner.shares import LayerKind, Share
from manyheads.planner.workload import Workload

_PADDING = 1.15  # slots for each token, where attention needs rows
_MATRIX_COPIES = 4  # of one that is updated whole: as it arrives, in order, its state, and the products made of it
_DIVERGENCE_BYTES = 16  # for each logit


class Memory(NamedTuple):
    """The bytes on one rank's device at its peak, by part."""

    weights: float
    gradients: float  # with the buffers that reduce them
    optimizer: float
    activations: float  # or the optimizer's scratch space, which takes their place, if that is larger


def saved_bytes(workload: Workload, candidate: Candidate) -> dict[LayerKind, float]:
    """Return the bytes that each kind of layer keeps for the backward pass, for each token of the longer side.

    A user's sublayer is taken to keep what the built-in one does.
    """
    return _saved_bytes(workload, candidate.tensor, candidate.sequence, candidate.context > 1)


@cache
def _saved_bytes(workload: Workload, tensor: int, sequence: bool, has_context_split: bool) -> dict[LayerKind, float]:
    model = workload.spec
    size = workload.number_bytes
    source, target = (length / max(workload.lengths) for length in workload.lengths)
    # Outside CUDA, RMSNorm is not one kernel: it works in fp32 and keeps its input and its result.
    rms = size if workload.on_gpu else 8
    norm = rms if model.norm_type == "rms" else size
    mask: float = 0
    if model.dropout:
        mask = 1 if workload.on_gpu else 1 / 8
    sublayer = model.d_model * (norm + size + mask) / (tensor if sequence else 1)
    dense = size * model.d_ff / tensor * {"relu": 1, "swiglu": 4, "geglu": 4}.get(model.activation, 2)
    # A row for each of a token's experts, on its way in and out; and the router's probabilities.
    routed = (model.experts_per_token * 2 * size * model.d_model + 4 * model.experts) / tensor
    experts = routed + (model.experts_per_token + model.shared_experts) * dense

    keys = model.heads * model.key_size / tensor
    values = model.heads * model.value_size / tensor
    padding = 1 if workload.has_flash else _PADDING
    grouped = model.key_heads / model.heads  # keys and values are repeated for the kernel, beside their projection
    per_query = size * padding * (keys + values)
    per_key = size * padding * (keys + values)
    if model.qk_norm:
        per_query += rms * keys
        per_key += rms * keys * grouped
    spared = rms * keys * (target + source * grouped) if model.qk_norm == "self" else 0  # in cross-attention
    # A context split keeps the exchanged copies, and the projection only for the sake of a norm.
    if model.qk_norm if has_context_split else grouped < 1:
        per_key += size * values * grouped
    if has_context_split or not workload.has_flash:
        per_query += size * values
    is_rotated = workload.has_flash and workload.positions_act_on == "queries_and_keys" and not model.qk_norm
    rotated = 2 * size * keys if is_rotated and not has_context_split else 0
    longest = max(workload.lengths)

    def attention_weights(window: int | None) -> float:
        """Return the bytes of attention weights that are kept for one query."""
        if workload.positions_act_on != "scores" and not model.attention_dropout:  # then they never exist
            return 0
        return 4 * padding * model.heads / tensor * 2 * keys_seen(model, window, longest, not model.encoder_layers)

    saved: dict[LayerKind, float] = {}
    for kind in workload.layer_kinds:
        seen = keys_seen(model, kind.window, longest, causal=not model.encoder_layers)
        copies = seen / model.block_size if seen < longest and not workload.has_flash else 1  # in sparse tiles
        queries = per_query + attention_weights(kind.window)
        layer = 2 * sublayer + (experts if kind.has_experts else dense) + queries + copies * per_key + rotated
        cross = target * (sublayer + queries) + source * per_key - spared if source else 0
        saved[kind] = target * layer + cross if kind.is_decoder else source * layer
    return saved


@cache
def _deferred_bytes(workload: Workload, tensor: int, sequence: bool) -> dict[LayerKind, float]:
    """Return as `saved_bytes` does what waits for the weights' gradients: each matrix's input, and its output's."""
    model = workload.spec
    source, target = (length / max(workload.lengths) for length in workload.lengths)
    outside = model.d_model / (tensor if sequence else 1)
    head = (model.key_size + model.value_size) / tensor
    queries = 2 * outside + model.heads * head
    keys = model.key_heads * head
    dense = 2 * outside + model.d_ff / tensor * (3 if model.is_gated else 2)
    routed = model.experts_per_token * (2 * model.d_model / tensor + dense - 2 * outside)
    numbers = {}
    for kind in workload.layer_kinds:
        layer = queries + keys + (routed + model.shared_experts * dense if kind.has_experts else dense)
        cross = target * queries + source * keys if source else 0
        numbers[kind] = target * layer + cross if kind.is_decoder else source * layer
    return {kind: workload.number_bytes * count for kind, count in numbers.items()}


def peak_memory(workload: Workload, candidate: Candidate) -> Memory:
    """Estimate the peak memory, by part, of the rank that needs most."""
    return max((rank_memory(workload, candidate, share) for share in workload.distinct_shares(candidate)), key=sum)


def recomputed(workload: Workload, candidate: Candidate, share: Share) -> list[int]:
    """Return the numbers of the layers whose activations this rank recomputes in the backward pass."""
    offloads_instead = candidate.activation_offload and not candidate.activation_checkpointing
    return [] if offloads_instead else relieved(workload, candidate, share)


def offloaded_bytes(workload: Workload, candidate: Candidate, share: Share) -> float:
    """Return the bytes of activations that this rank sends to the host in one pass."""
    if not candidate.activation_offload:
        return 0
    saved = saved_bytes(workload, candidate)
    if candidate.activation_checkpointing:
        saved = dict.fromkeys(saved, _input_bytes(workload, candidate))
    layers = relieved(workload, candidate, share)
    return workload.pass_tokens(candidate) * sum(saved[share.kinds[layer]] for layer in layers)


def passes_in_flight(workload: Workload, candidate: Candidate, share: Share) -> float:
    """Return the most passes through all its stages whose activations this rank holds at once."""
    ahead = candidate.schedule.warm_up_passes(share.rank) + 1
    return min(workload.passes(candidate), ahead / candidate.virtual_stages)


def _input_bytes(workload: Workload, candidate: Candidate) -> float:
    """Return the bytes of a layer's input for each token."""
    return workload.number_bytes * workload.spec.d_model / (candidate.tensor if candidate.sequence else 1)


def relieved(workload: Workload, candidate: Candidate, share: Share) -> list[int]:
    """Return the numbers of the layers whose activations this rank recomputes or offloads.

    For `activation_gib` they are the fewest layers that keep within it, or else all. Those that keep most go first.
    """
    if not candidate.activation_gib:
        return list(share.kinds) if candidate.activation_checkpointing or candidate.activation_offload else []
    saved = saved_bytes(workload, candidate)
    layers = sorted(share.kinds, key=lambda layer: -saved[share.kinds[layer]])
    budget = candidate.activation_gib * 2**30

    def fits(count: int) -> bool:
        return _activations(workload, candidate, share, layers[:count]) <= budget

    if fits(0):
        return []
    # The first recomputed layer needs room to run again. From there on, each further one lowers the peak.
    return layers[: bisect_left(range(len(layers)), True, lo=1, key=fits)]


def rank_memory(workload: Workload, candidate: Candidate, share: Share) -> Memory:
    """Estimate the peak memory, by part, of a rank that has this share of the model."""
    model = workload.spec
    size = workload.number_bytes
    count = share.held(candidate)
    owned = 0 if candidate.offload and workload.on_gpu else share.owned(candidate)
    zero = zero_stage(candidate.zero, candidate.gradient_ranks)
    bucket = bucket_size(model, candidate.tensor)
    largest = _largest_matrix(workload, candidate, share)
    relieved_layers = relieved(workload, candidate, share)
    activations = _activations(workload, candidate, share, relieved_layers)
    activations = max(activations, _MATRIX_COPIES * 4 * workload.largest_whole)
    trained = workload.trained_share  # the others have neither gradients nor an fp32 copy
    teacher = workload.teacher.parameter_count(None, candidate.tensor) if workload.teacher and share.is_last else 0
    if zero == 3:  # a shard; and what is gathered or on its way: the vocabulary, a layer, and those fetched ahead
        layer = _layer_size(workload, candidate, share) + gathered_size(model, candidate.tensor)
        vocabulary = max(share.vocabularies.values(), default=0)
        # The gradients of all of a layer's experts wait for the reduction. The activations count the largest matrix's.
        waiting = max(_experts_of_a_layer(candidate, share) - largest, 0)
        return Memory(
            weights=size * (share.owned(candidate) + vocabulary + min(layer, count) + teacher),
            gradients=trained * (4 * owned + size * waiting) + 3 * 4 * bucket,
            optimizer=(4 * trained + workload.optimizer_bytes) * owned,
            activations=activations,
        )
    if zero == 2:  # a shard, and the buckets that are filling or on their way
        gradients = 4 * trained * owned + 4 * min(2 * bucket + largest, trained * count)
    else:
        gradients = 4 * trained * count
        if workload.passes(candidate) == 1:  # the gradients appear only as the activations go
            # The last layer to run backward is an encoder's, if there is one, and those keep least.
            at_the_end = (
                _backward_bytes(workload, candidate, share, True, min) if relieved_layers else 2 * size * largest
            )
            activations = max(activations - gradients, at_the_end)
    master = 0 if size == 4 else 4 * trained  # fp32 needs no second copy
    return Memory(size * (count + teacher), gradients, (master + workload.optimizer_bytes) * owned, activations)


def _layer_size(workload: Workload, candidate: Candidate, share: Share) -> float:
    """Return the count of parameters in the rank's largest layer, which ZeRO 3 gathers whole."""
    last_numbers = {kind: number for number, kind in share.kinds.items()}
    last_of_each_kind = [range(number, number + 1) for number in last_numbers.values()]
    return max(
        workload.model.parameter_count(layer, candidate.tensor)
        - workload.model.expert_count(layer, candidate.tensor) * (1 - 1 / candidate.expert)
        for layer in last_of_each_kind
    )


def _experts_of_a_layer(candidate: Candidate, share: Share) -> float:
    """Return the count of parameters in the experts that the rank has of one layer."""
    return share.experts / max(share.expert_layers, 1) / candidate.expert


def _largest_matrix(workload: Workload, candidate: Candidate, share: Share) -> float:
    """Return the count of parameters in the rank's largest matrix, of those that may be larger than a bucket.

    That is a vocabulary's, or the first matrix of all of a layer's experts.
    """
    experts = _experts_of_a_layer(candidate, share)
    return max([*share.vocabularies.values(), experts * (2 / 3 if workload.spec.is_gated else 1 / 2)])


def _activations(workload: Workload, candidate: Candidate, share: Share, relieved: list[int]) -> float:
    """Return the peak bytes of a rank's activations if it recomputes or offloads these layers.

    They are what the passes in flight keep, and the scratch space of the backward pass or of the loss.
    """
    model = workload.spec
    size = workload.number_bytes
    tokens = workload.most_pass_tokens(candidate)
    saved = saved_bytes(workload, candidate)
    virtual_stages = candidate.virtual_stages
    inputs = 0 if candidate.activation_offload else _input_bytes(workload, candidate)
    kept = sum(saved[kind] * count for kind, count in share.counts.items())
    kept -= sum(saved[share.kinds[layer]] - inputs for layer in relieved)
    if not workload.layer_class.keeps_activations:  # but for the streams at each stage's end, in fp64
        kept = 8 * workload.layer_class.streams * model.d_model * virtual_stages
    in_layers = kept
    # What enters and leaves a stage.
    kept += size * model.d_model * (6 if candidate.pipeline > 1 else 2) * virtual_stages
    backward = _backward_bytes(workload, candidate, share, bool(relieved))
    loss = _loss_bytes(workload, candidate, share) if share.is_last else 0.0
    held = kept * passes_in_flight(workload, candidate, share) + _waiting(workload, candidate, share, in_layers)
    return tokens * held + max(backward, loss)


def _backward_bytes(
    workload: Workload, candidate: Candidate, share: Share, has_relieved_layers: bool, pick: Callable = max
) -> float:
    """Return the bytes of the backward pass's scratch space, with any layer that it recomputes or fetches.

    `pick` chooses among the rank's kinds of layer, by what they keep.
    """
    saved = saved_bytes(workload, candidate)
    layers = 1.5 if has_relieved_layers or not workload.layer_class.keeps_activations else 0.5
    if has_relieved_layers and candidate.activation_offload and not candidate.activation_checkpointing:
        layers = 2  # with the one that is on its way
    of_a_layer = workload.most_pass_tokens(candidate) * pick((saved[kind] for kind in share.counts), default=0)
    return layers * of_a_layer + 2 * workload.number_bytes * _largest_matrix(workload, candidate, share)


def _waiting(workload: Workload, candidate: Candidate, share: Share, in_layers: float) -> float:
    """Return the bytes for each token that zero bubble adds, on a rank whose layers keep `in_layers` for each.

    A backward pass swaps a stage's activations for what its weights' gradients need, and some earlier ones still wait.
    """
    stages = candidate.virtual_stages
    if not (candidate.schedule.defers(share.rank + (stages - 1) * candidate.pipeline) and workload.trained_share > 0.5):
        return 0
    by_kind = _deferred_bytes(workload, candidate.tensor, candidate.sequence)
    of_a_pass = sum(by_kind[kind] * count for kind, count in share.counts.items())
    not_in_flight = (workload.passes(candidate) - passes_in_flight(workload, candidate, share)) * stages
    waiting = min(candidate.schedule.passes_deferred(share.rank), not_in_flight)
    return (waiting * of_a_pass + max(of_a_pass - in_layers, 0)) / stages


def _loss_bytes(workload: Workload, candidate: Candidate, share: Share) -> float:
    """Return the bytes of the loss's scratch space: one chunk of logits, and the output matrix's gradient."""
    size = workload.number_bytes
    rows = workload.vocab_size / candidate.tensor
    most_logits = LOSS_CHUNK_LOGITS if workload.on_gpu else CPU_LOSS_CHUNK_LOGITS
    chunk = min(workload.most_pass_tokens(candidate), max(most_logits / rows, LOSS_CHUNK_TOKENS))
    scratch = chunk * rows * (8 if workload.on_gpu else size) + (4 + size) * max(share.vocabularies.values())
    if workload.loss.copies > 1 or workload.teacher is not None:
        scratch += chunk * rows * _DIVERGENCE_BYTES
    return scratch
