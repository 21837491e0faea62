"""The peak of tensors on a rank's device, by part. It follows what our layers save and what ZeRO allocates."""

from typing import NamedTuple

from manyheads.backends.gpus import CPU_LOSS_CHUNK_LOGITS, LOSS_CHUNK_LOGITS, LOSS_CHUNK_TOKENS
from manyheads.launcher.planner.workload import Choice, Workload
from manyheads.model.attention.sparse import keys_seen
from manyheads.model.structure import stack_sizes
from manyheads.parallel.deepspeed.settings import bucket_size, gathered_size, zero_stage

_PADDING = 1.15  # slots for each token, where attention needs rows


class Memory(NamedTuple):
    weights: float
    gradients: float  # with the buffers that reduce them
    optimizer: float
    activations: float  # or the optimizer's scratch space, which takes their place, if that is larger


def saved_bytes(work: Workload, tensor: int) -> tuple[float, float]:
    """What an encoder layer and a decoder layer keep for the backward pass, for each token of the longer side.

    A user's sublayer is taken to keep what the built-in one does.
    """
    model, size = work.config.model, work.number_bytes
    source, target = (length / max(work.lengths) for length in work.lengths)
    # Outside CUDA, RMSNorm is not one kernel: it works in fp32 and keeps its input and its result.
    rms = size if work.on_gpu else 8
    mask = (1 if work.on_gpu else 1 / 8) if model.dropout else 0
    sublayer = model.d_model * ((rms if model.norm_type == "rms" else size) + size + mask)
    feed_forward = size * model.d_ff / tensor * {"relu": 1, "swiglu": 4, "geglu": 4}.get(model.activation, 2)
    keys, values = (model.heads * width / tensor for width in (model.key_size, model.value_size))
    padding = 1 if work.has_flash else _PADDING
    per_key = size * padding * (keys + values) + (rms * keys if model.qk_norm else 0)
    per_query = per_key + (0 if work.has_flash else size * values)
    seen = keys_seen(model, max(work.lengths), causal=not model.encoder_layers)
    if model.positions == "relative" or model.attention_dropout:  # the attention weights exist
        per_query += 4 * padding * model.heads / tensor * 2 * seen
    copies = seen / model.block_size if seen < max(work.lengths) and not work.has_flash else 1  # in sparse tiles
    turned = 2 * size * keys if work.has_flash and model.positions == "rotary" and not model.qk_norm else 0
    layer = 2 * sublayer + feed_forward + per_query + copies * per_key + turned
    return source * layer, target * (layer + (sublayer + per_query if source else 0)) + source * per_key


def peak_memory(work: Workload, choice: Choice) -> Memory:
    """On the stage where it is largest."""
    saved = saved_bytes(work, choice.tensor)
    return max((_stage_memory(work, choice, saved, *stage) for stage in enumerate(work.stages(choice))), key=sum)


def _stage_memory(work: Workload, choice: Choice, saved: tuple[float, float], stage: int, layers: range) -> Memory:
    model, size = work.config.model, work.number_bytes
    count = work.model.parameter_count(layers, choice.tensor)
    own = 0 if choice.offload and work.on_gpu else count / choice.data
    zero = zero_stage(choice.zero, choice.data)
    bucket = bucket_size(model, choice.tensor)
    vocabulary = max(work.model.embedding_sizes(layers, choice.tensor).values(), default=0)

    activations = _activations(work, choice, saved, stage, layers, vocabulary)
    if zero == 3:  # a shard; and what is gathered or on its way: the vocabulary, a layer, and those fetched ahead
        layer = work.model.parameter_count(range(model.depth - 2, model.depth - 1), choice.tensor)
        weights = size * (count / choice.data + vocabulary + min(layer + gathered_size(model, choice.tensor), count))
        return Memory(
            weights,
            4 * own + 3 * 4 * bucket,
            (4 + work.optimizer_bytes) * own,
            max(activations, 4 * min(own, 2 * bucket)),
        )
    if zero == 2:  # a shard, and the buckets that are filling or on their way
        gradients = 4 * own + 4 * min(2 * bucket + vocabulary, count)
    else:
        gradients = 4 * count
        if work.passes(choice) == 1:  # the gradients appear only as the activations go
            activations = max(activations - gradients, 2 * size * vocabulary)
    master = 0 if size == 4 else 4  # fp32 needs no second copy
    return Memory(size * count, gradients, (master + work.optimizer_bytes) * own, activations)


def _activations(
    work: Workload, choice: Choice, saved: tuple[float, float], stage: int, layers: range, vocabulary: float
) -> float:
    model, size, tokens = work.config.model, work.number_bytes, work.pass_tokens(choice)
    counts = stack_sizes(model, layers)
    largest = max(layer if count else 0 for layer, count in zip(saved, counts, strict=True))
    kept = sum(layer * count for layer, count in zip(saved, counts, strict=True))
    if choice.activation_checkpointing:
        kept = size * model.d_model * sum(counts)
    kept += size * model.d_model * (6 if choice.pipeline > 1 else 2)  # what enters and leaves the stage
    in_flight = min(work.passes(choice), choice.pipeline - stage)
    backward = tokens * largest * (1.5 if choice.activation_checkpointing else 0.5) + 2 * size * vocabulary
    loss = 0.0
    if layers.stop == model.depth:
        rows = work.vocab_size / choice.tensor
        chunk = min(
            tokens, max((LOSS_CHUNK_LOGITS if work.on_gpu else CPU_LOSS_CHUNK_LOGITS) / rows, LOSS_CHUNK_TOKENS)
        )
        loss = chunk * rows * (8 if work.on_gpu else size) + (4 + size) * vocabulary
    return tokens * kept * in_flight + max(backward, loss)
