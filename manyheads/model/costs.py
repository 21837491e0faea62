"""A model's size and work, worked out from its config, and the pipeline cuts that follow from them."""

from itertools import accumulate, pairwise

from manyheads.config.schema import ModelConfig


def parameter_count(config: ModelConfig, vocab_size: int) -> int:
    d = config.d_model
    norms = 2 * config.encoder_layers + 3 * config.decoder_layers + 2 * (config.norm == "pre")
    biases = (config.d_ff + d) * (config.encoder_layers + config.decoder_layers)
    embeddings = vocab_size * d * (1 if config.tie_embeddings else 3)
    positions = 2 * config.max_positions * d * (config.positions == "learned")
    return sum(layer_costs(config, vocab_size)[:-1]) + 2 * d * norms + biases + embeddings + positions


def layer_costs(config: ModelConfig, vocab_size: int) -> list[int]:
    """Each layer's multiplications by a weight, for one source and one target token."""
    attention = 2 * config.d_model * config.heads * (config.key_size + config.value_size)
    feed_forward = 2 * config.d_model * config.d_ff
    encoder, decoder = attention + feed_forward, 2 * attention + feed_forward
    return [encoder] * config.encoder_layers + [decoder] * config.decoder_layers + [config.d_model * vocab_size]


def pipeline_stages(config: ModelConfig, vocab_size: int, stages: int, cuts: list[int] | None = None) -> list[range]:
    """Each stage's layers: at the given cuts, or else where the slowest stage is as fast as it can be."""
    if cuts is None:
        cuts = _balanced_cuts(layer_costs(config, vocab_size), stages)
    return [range(*bounds) for bounds in pairwise([0, *cuts, config.depth])]


def _balanced_cuts(costs: list[int], stages: int) -> list[int]:
    before = [0, *accumulate(costs)]
    # For the first n layers on the stages so far: the slowest stage, the sum of squares to break ties, the cuts.
    best: dict[int, tuple[int, int, list[int]]] = {n: (before[n], before[n] ** 2, []) for n in range(1, len(before))}
    for stage in range(2, stages + 1):
        best = {
            n: min(
                (max(slowest, before[n] - before[cut]), squares + (before[n] - before[cut]) ** 2, [*cuts, cut])
                for cut, (slowest, squares, cuts) in best.items()
                if cut < n
            )
            for n in range(stage, len(before))
        }
    return best[len(costs)][2]
