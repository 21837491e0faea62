"""A model's size and work, worked out from its config, and the pipeline cuts that follow from them."""

from itertools import pairwise

import numpy as np

from manyheads.config.schema import ModelConfig

RELATIVE_BUCKETS = 32
RELATIVE_REACH = 128  # beyond this, all distances share a bucket
LOSS_CHUNK_TOKENS = 256  # the fewest in a chunk of the loss, since each chunk reads the whole matrix


def hidden_features(config: ModelConfig) -> int:
    """Out of the feed-forward's first matrix."""
    return config.d_ff * (1 + config.is_gated)


def vocabulary_roles(config: ModelConfig, layers: range) -> list[str]:
    """The uses that these layers have for a vocabulary matrix."""
    places = {"source": 0, "target": config.encoder_layers, "output": config.depth - 1}
    depths = {"source": config.encoder_layers, "target": config.decoder_layers, "output": 1}
    return [role for role, layer in places.items() if layer in layers and depths[role]]


def matrix_rows(config: ModelConfig, vocab_size: int, layers: range) -> dict[str, int]:
    """The vocabulary matrices that these layers need, by name."""
    names = map(config.matrix_of, vocabulary_roles(config, layers))
    return {name: config.labels if name == "labels" else vocab_size for name in names}


def final_norms(config: ModelConfig, layers: range) -> tuple[bool, bool]:
    """Whether these layers have the norm that ends the encoder, and the one that ends the decoder."""
    is_pre, has_output = config.norm == "pre", config.depth - 1 in layers
    return is_pre and config.encoder_layers - 1 in layers, is_pre and has_output and config.decoder_layers > 0


def crossing(config: ModelConfig, cut: int) -> tuple[bool, bool]:
    """Whether the source side and the target side cross a cut just before layer `cut`."""
    last_reader = config.depth - 1 - (config.decoder_layers > 0)  # of the encoder's output
    return config.encoder_layers > 0 and 0 < cut <= last_reader, config.encoder_layers < cut < config.depth


def keys_seen(config: ModelConfig, length: float, causal: bool) -> float:
    """About how many each query of self-attention is multiplied with."""
    if config.window is None:
        return length
    near = config.window * (1 if causal else 2) + config.block_size * (1 + config.random_blocks)
    return min(near + 2 * config.global_tokens, length)


def stack_sizes(config: ModelConfig, layers: range) -> tuple[int, int]:
    """How many of these layers are the encoder's, and how many the decoder's."""
    seam = config.encoder_layers
    return len(range(layers.start, min(layers.stop, seam))), len(
        range(max(layers.start, seam), min(layers.stop, config.depth - 1))
    )


def position_roles(config: ModelConfig, layers: range) -> list[str]:
    """The sides whose positions these layers need."""
    if config.positions in ("sinusoidal", "learned"):
        return [role for role in vocabulary_roles(config, layers) if role != "output"]
    return [side for side, count in zip(("source", "target"), stack_sizes(config, layers), strict=True) if count]


def _matrix_sizes(config: ModelConfig) -> tuple[int, int]:
    """The weights of an attention's four projections, and of a feed-forward's matrices."""
    attention = 2 * config.d_model * config.heads * (config.key_size + config.value_size)
    return attention, config.d_model * (hidden_features(config) + config.d_ff)


def parameter_count(config: ModelConfig, vocab_size: int, layers: range | None = None, tensor: int = 1) -> int:
    """Of the whole model; or on one tensor rank of the stage that has these layers, but for padding."""
    layers, d = layers or range(config.depth), config.d_model
    encoders, decoders = stack_sizes(config, layers)
    feed_forwards = encoders + decoders
    attentions = feed_forwards + decoders * (config.encoder_layers > 0)
    attention, feed_forward = _matrix_sizes(config)
    sides = len(position_roles(config, layers))
    split = attentions * attention + feed_forwards * (feed_forward + hidden_features(config) * config.bias)
    split += d * sum(matrix_rows(config, vocab_size, layers).values())
    split += sides * config.heads * RELATIVE_BUCKETS * (config.positions == "relative")
    whole = (
        (attentions + feed_forwards + sum(final_norms(config, layers))) * d * (2 if config.norm_type == "layer" else 1)
    )
    whole += feed_forwards * d * config.bias + attentions * 2 * config.key_size * config.qk_norm
    whole += sides * config.max_positions * d * (config.positions == "learned")
    return split // tensor + whole


def layer_flops(config: ModelConfig, vocab_size: int, source: float, target: float) -> list[float]:
    """Each layer's work in the forward pass of one example with these lengths. The backward pass is twice that."""
    attention, feed_forward = _matrix_sizes(config)
    pairing = config.heads * (config.key_size + config.value_size)  # of one query with one key
    encoder = source * (attention + feed_forward + keys_seen(config, source, False) * pairing)
    decoder = target * (attention + feed_forward + keys_seen(config, target, True) * pairing)
    if config.encoder_layers:
        decoder += target * source * pairing + (target + source) * attention / 2
    output = target * config.d_model * (config.labels or vocab_size)
    return [
        2 * products for products in [encoder] * config.encoder_layers + [decoder] * config.decoder_layers + [output]
    ]


def pipeline_stages(config: ModelConfig, vocab_size: int, stages: int, cuts: list[int] | None = None) -> list[range]:
    """Each stage's layers: at the given cuts, or else where the slowest stage is as fast as it can be."""
    if cuts is None:
        cuts = _balanced_cuts(layer_flops(config, vocab_size, 1, 1), stages)
    return [range(*bounds) for bounds in pairwise([0, *cuts, config.depth])]


def _balanced_cuts(costs: list[float], stages: int) -> list[int]:
    before = np.cumsum([0, *costs])
    load = np.where(before > before[:, None], before - before[:, None], np.inf)  # of a stage [from, to)
    slowest = load[0]
    for _ in range(stages - 1):
        slowest = np.maximum(slowest[:, None], load).min(axis=0)
    # Of the ways to be that fast, the most even.
    squares = np.where(load <= slowest[-1], load**2, np.inf)
    best, last_cuts = squares[0], []
    for _ in range(stages - 1):
        last_cuts.append((best[:, None] + squares).argmin(axis=0))
        best = (best[:, None] + squares).min(axis=0)
    cuts = [len(costs)]
    for last_cut in reversed(last_cuts):
        cuts.insert(0, int(last_cut[cuts[0]]))
    return cuts[:-1]
