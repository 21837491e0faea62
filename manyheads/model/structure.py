"""Which parts a model has, and which of its layers use each. The modules, costs and exports all follow from this.

Layers are numbered through the encoder, then the decoder; the output projection is the last. Either stack may have
none. An embedding goes with the layer after it.
"""

from collections.abc import Iterable
from typing import NamedTuple

from manyheads.config.model import LayerSpec, ModelConfig
from manyheads.config.resolved import ModelSpec

SIDES = {"encoder": "source", "decoder": "target"}


def stacks(config: ModelSpec) -> dict[str, range]:
    """Return the numbers of each stack's layers."""
    return {"encoder": range(config.encoder_layers), "decoder": range(config.encoder_layers, config.depth - 1)}


def parts_of_layer(config: ModelSpec, number: int) -> list[str]:
    """Return the modules that a layer uses, by their names in the model."""
    parts = [f"embeddings.{config.matrix_of(role)}" for role in vocabulary_roles(config, range(number, number + 1))]
    if number == config.depth - 1:
        return parts + _parts_of_output(config)
    layer = config.layers[number]
    side = SIDES[layer.stack]
    parts.append(layer.name)
    for ending, encoding in config.position_encodings.items():
        if layer.number == 0 or encoding.cls.acts_on != "embeddings":
            parts.append(f"positions.{side}{ending}")
    if layer.number == 0 and config.embedding_norm:
        parts.append(f"{side}_norm")
    if config.norm == "pre" and layer.stack == "encoder" and layer.is_last:
        parts.append("encoder_norm")
    return parts


def _parts_of_output(config: ModelSpec) -> list[str]:
    parts = []
    if config.norm == "pre" and config.decoder_layers:
        parts.append("decoder_norm")
    if config.output_transform:
        parts.append(f"transform.{config.output_transform}")
    return parts


def last_norm(config: ModelConfig) -> str:
    """Return the name of the norm whose output is projected."""
    last = config.layers[-1]
    return f"{last.stack}_norm" if config.norm == "pre" else f"{last.name}.norms.feed_forward"


def parts_of(config: ModelSpec, layers: Iterable[int]) -> list[str]:
    """Return the modules that these layers use, each once."""
    return list(dict.fromkeys(part for layer in layers for part in parts_of_layer(config, layer)))


def vocabulary_roles(config: ModelSpec, layers: range) -> list[str]:
    """Return the uses that these layers have for a vocabulary matrix: `source`, `target` and `output`."""
    users = {SIDES[stack]: numbers.start for stack, numbers in stacks(config).items() if numbers}
    users["output"] = config.depth - 1
    return [role for role, layer in users.items() if layer in layers]


def stack_sizes(config: ModelSpec, layers: range) -> tuple[int, ...]:
    """Return how many of these layers are the encoder's, and how many the decoder's."""
    return tuple(
        len(range(max(layers.start, own.start), min(layers.stop, own.stop))) for own in stacks(config).values()
    )


def crossing(config: ModelSpec, boundary: int) -> tuple[int, int]:
    """Return how many vectors of a source token and of a target token cross a stage boundary before this layer."""
    last_reader = config.depth - (2 if config.decoder_layers else 1)  # of the encoder's output
    vectors = {
        "encoder": 1 if config.encoder_layers and 0 < boundary <= last_reader else 0,
        "decoder": 1 if config.encoder_layers < boundary < config.depth else 0,
    }
    if boundary < config.depth - 1:
        layer = config.layers[boundary]
        if layer.number > 0:  # the boundary lies within its stack
            vectors[layer.stack] = layer.kind.cls.streams
    return vectors["encoder"], vectors["decoder"]


class Stage(NamedTuple):
    """Layers that a rank runs one after another."""

    roles: list[str]  # its uses for a vocabulary matrix
    encoder: list[LayerSpec]
    decoder: list[LayerSpec]
    ends_encoder: bool
    takes: tuple[int, int]  # from the stage before, as `crossing` counts them
    gives: tuple[int, int]

    @classmethod
    def of(cls, config: ModelSpec, layers: range) -> "Stage":
        """Return the stage that has the layers of these numbers."""
        specs = config.layers[layers.start : layers.stop]
        return cls(
            roles=vocabulary_roles(config, layers),
            encoder=[layer for layer in specs if layer.stack == "encoder"],
            decoder=[layer for layer in specs if layer.stack == "decoder"],
            ends_encoder=config.encoder_layers - 1 in layers,
            takes=crossing(config, layers.start),
            gives=crossing(config, layers.stop),
        )
