"""The bytes that a rank sends in a step. A test holds them to what the engine's collectives carry."""

from itertools import compress
from typing import NamedTuple

from manyheads.launcher.planner.workload import Choice, Workload
from manyheads.model.structure import crossing, stack_sizes, vocabulary_roles
from manyheads.parallel.deepspeed.settings import gathered_size, zero_stage


class Traffic(NamedTuple):
    tensor: float
    pipeline: float
    gradients: float  # reduce-scattered over the data ranks in fp32, and summed between stages that share a matrix
    weights: float  # gathered from the data ranks, in the working type


def stage_traffic(work: Workload, choice: Choice, layers: range) -> Traffic:
    """Round a ring of n ranks, a reduce-scatter or a gather sends (n - 1) / n of a tensor. An all-reduce is both."""
    model, size, passes = work.config.model, work.number_bytes, work.passes(choice)
    tokens = passes * work.pass_tokens(choice) / max(work.lengths)
    source, target = (tokens * length * model.d_model * size for length in work.lengths)  # a side's states

    (encoders, decoders), roles = stack_sizes(model, layers), vocabulary_roles(model, layers)
    sublayers = 2 * encoders * source + (3 if model.encoder_layers else 2) * decoders * target
    reduced = sublayers * (3 if choice.activation_checkpointing else 2) + decoders * source
    reduced += sum(source if role == "source" else target for role in roles)
    handed = sum(sum(compress((source, target), crossing(model, edge))) for edge in (layers.start, layers.stop))
    count, others = work.model.parameter_count(layers, choice.tensor), 1 - 1 / choice.data
    matrices = work.model.embedding_sizes(layers, choice.tensor)
    zero = zero_stage(choice.zero, choice.data)
    gradients = 4 * count * others * (1 if zero == 1 else passes)
    for name, elements in matrices.items():
        holders = len(work.tied(choice).get(f"{name}.weight", [0]))
        gradients += 2 * 4 * elements / choice.data * (1 - 1 / holders)
    gathered: float = count
    if zero == 3:  # at each use, in each direction; but what was used last going forward is still there coming back
        uses = count - sum(matrices.values()) + sum(matrices[f"embeddings.{model.matrix_of(role)}"] for role in roles)
        kept = gathered_size(model, choice.tensor) + matrices[f"embeddings.{model.matrix_of('output')}"]
        gathered = passes * max(2 * uses - kept, count)
    return Traffic(2 * reduced * (1 - 1 / choice.tensor), handed, gradients, size * gathered * others)
