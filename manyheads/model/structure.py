"""Which parts a model has, and which of its layers use each. The modules, costs and exports all follow from this.

Layers are numbered through the encoder, then the decoder; the output projection is the last. Either stack may have
none. An embedding goes with the layer after it.
"""

from collections.abc import Iterable
from typing import NamedTuple

from manyheads.config.schema import ModelConfig

SIDES = {"encoder": "source", "decoder": "target"}


def stacks(config: ModelConfig) -> dict[str, range]:
    """The numbers of each one's layers."""
    return {"encoder": range(config.encoder_layers), "decoder": range(config.encoder_layers, config.depth - 1)}


def sublayers(config: ModelConfig, stack: str) -> tuple[str, ...]:
    """In the order that they run."""
    if stack == "decoder" and config.encoder_layers:
        return "self_attention", "cross_attention", "feed_forward"
    return "self_attention", "feed_forward"


def parts_of_layer(config: ModelConfig, layer: int) -> list[str]:
    """The modules that a layer uses, by their names in the model. Pre-norm adds a norm at the end of each stack."""
    parts = [f"embeddings.{config.matrix_of(role)}" for role in vocabulary_roles(config, range(layer, layer + 1))]
    for stack, numbers in stacks(config).items():
        if layer in numbers:
            parts.append(f"{stack}.{layer - numbers.start}")
            if layer == numbers.start or config.positions in ("rotary", "relative"):
                parts.append(f"positions.{SIDES[stack]}")
            if layer == numbers.start and config.embedding_norm:
                parts.append(f"{SIDES[stack]}_norm")
        if config.norm == "pre" and numbers and layer == (numbers[-1] if stack == "encoder" else numbers.stop):
            parts.append(f"{stack}_norm")
    return parts + (
        [f"transform.{config.output_transform}"] * bool(config.output_transform and layer == config.depth - 1)
    )


def last_norm(config: ModelConfig) -> str:
    """The one whose output is projected."""
    stack = "decoder" if config.decoder_layers else "encoder"
    return f"{stack}_norm" if config.norm == "pre" else f"{stack}.{len(stacks(config)[stack]) - 1}.norms.feed_forward"


def parts_of(config: ModelConfig, layers: Iterable[int]) -> list[str]:
    return list(dict.fromkeys(part for layer in layers for part in parts_of_layer(config, layer)))


def vocabulary_roles(config: ModelConfig, layers: range) -> list[str]:
    """The uses that these layers have for a vocabulary matrix."""
    users = {SIDES[stack]: numbers.start for stack, numbers in stacks(config).items() if numbers}
    return [role for role, layer in (users | {"output": config.depth - 1}).items() if layer in layers]


def stack_sizes(config: ModelConfig, layers: range) -> tuple[int, ...]:
    """How many of these layers are the encoder's, and how many the decoder's."""
    return tuple(
        len(range(max(layers.start, own.start), min(layers.stop, own.stop))) for own in stacks(config).values()
    )


def crossing(config: ModelConfig, boundary: int) -> tuple[int, int]:
    """How many vectors of a source token and of a target token cross a stage boundary just before this layer."""
    last_reader = config.depth - (2 if config.decoder_layers else 1)  # of the encoder's output
    sides = config.encoder_layers > 0 and 0 < boundary <= last_reader, config.encoder_layers < boundary < config.depth
    both_streams = (config.reversible and boundary in own[1:] for own in stacks(config).values())
    source, target = (one + other for one, other in zip(sides, both_streams, strict=True))
    return source, target


class Stage(NamedTuple):
    """Layers that a rank runs one after another."""

    roles: list[str]
    encoder: list[str]  # the numbers of its layers there, as they are named
    decoder: list[str]
    ends_encoder: bool
    takes: tuple[int, int]  # from the stage before, as `crossing` counts them
    gives: tuple[int, int]

    @classmethod
    def of(cls, config: ModelConfig, layers: range) -> "Stage":
        encoder, decoder = ([str(n - own.start) for n in layers if n in own] for own in stacks(config).values())
        edges = (crossing(config, layers.start), crossing(config, layers.stop))
        return cls(vocabulary_roles(config, layers), encoder, decoder, config.encoder_layers - 1 in layers, *edges)
