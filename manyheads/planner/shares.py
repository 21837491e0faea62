"""The parts of a model that the ranks of a pipeline have."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

from manyheads.config.model import LayerSpec
from manyheads.config.resolved import ModelSpec
from manyheads.model.description import Description
from manyheads.model.structure import crossing, stack_sizes, vocabulary_roles
from manyheads.planner.candidate import Candidate


class LayerKind(NamedTuple):
    """The traits of a layer that decide its memory and traffic. Layers of one kind are estimated together."""

    is_decoder: bool
    has_experts: bool
    window: int | None

    @classmethod
    def of(cls, layer: LayerSpec) -> "LayerKind":
        """Return the kind of one layer of a resolved model."""
        return cls(layer.stack == "decoder", layer.has_experts, layer.window)


@dataclass(frozen=True, eq=False)
class Share:
    """What one rank of a pipeline has, on one tensor rank. Sizes are counts of parameters."""

    rank: int
    stages: list[range]
    kinds: dict[int, LayerKind]  # by layer, without the output projection
    dense: int
    experts: int  # before `parallel.expert` divides them
    vocabularies: dict[str, int]  # by part
    holders: dict[str, int]  # of each of those, among the ranks of the pipeline
    model: ModelSpec

    @cached_property
    def roles(self) -> list[str]:
        """The uses that its stages make of a vocabulary matrix, such as `source` or `output`."""
        return [role for layers in self.stages for role in vocabulary_roles(self.model, layers)]

    @cached_property
    def crossings(self) -> list[tuple[int, int]]:
        """For each end of each of its stages, the vectors of a source and of a target token that cross it."""
        return [crossing(self.model, edge) for layers in self.stages for edge in (layers.start, layers.stop)]

    @cached_property
    def stack_sizes(self) -> list[tuple[int, ...]]:
        """For each of its stages, the count of the encoder's layers and of the decoder's."""
        return [stack_sizes(self.model, layers) for layers in self.stages]

    @cached_property
    def counts(self) -> Counter[LayerKind]:
        """The count of its layers of each kind."""
        return Counter(self.kinds.values())

    @cached_property
    def expert_layers(self) -> int:
        """The count of its layers that have experts."""
        return sum(kind.has_experts for kind in self.kinds.values())

    @cached_property
    def is_last(self) -> bool:
        """Whether it has the output projection and the loss."""
        return self.stages[-1].stop == self.model.depth

    def held(self, candidate: Candidate) -> float:
        """Return the count of parameters that the rank computes with, before ZeRO shards them."""
        return self.dense + self.experts / candidate.expert

    def owned(self, candidate: Candidate) -> float:
        """Return the count of parameters in the rank's ZeRO shard, whose optimizer state it keeps.

        ZeRO divides experts between fewer ranks, by as much as there are fewer of them here.
        """
        return (self.dense + self.experts) / candidate.shards


@cache
def shares_of(
    model: Description, tensor: int, pipeline: int, virtual_stages: int, cuts: tuple[int, ...] | None
) -> list[Share]:
    """Divide the model into stages, deal them round the pipeline's ranks, and return each rank's share."""
    stages = _stages(model, pipeline, virtual_stages, cuts)
    specs = model.config.layers
    layers_by_rank = [tuple(chain(*stages[rank::pipeline])) for rank in range(pipeline)]
    vocabularies = [model.embedding_sizes(layers, tensor) for layers in layers_by_rank]
    holders = Counter(chain(*vocabularies))
    shares = []
    for rank, layers in enumerate(layers_by_rank):
        kinds = {number: LayerKind.of(specs[number]) for number in layers if number < len(specs)}
        count = model.parameter_count(layers, tensor)
        experts = model.expert_count(layers, tensor)
        dense = count - experts
        shares.append(
            Share(rank, stages[rank::pipeline], kinds, dense, experts, vocabularies[rank], holders, model.config)
        )
    return shares


@cache
def distinct_shares_of(
    model: Description, tensor: int, pipeline: int, virtual_stages: int, cuts: tuple[int, ...] | None
) -> dict[Share, int]:
    """Return the first of each set of ranks' shares that are alike, with the count of that set."""
    alike: dict[tuple, list[Share]] = {}
    for share in shares_of(model, tensor, pipeline, virtual_stages, cuts):
        stages = tuple(_stage_likeness(model, layers) for layers in share.stages)
        alike.setdefault((stages, tuple(share.kinds.values()), share.dense, share.experts), []).append(share)
    return {shares[0]: len(shares) for shares in alike.values()}


@cache
def _stage_likeness(model: Description, layers: range) -> tuple:
    """Return what two stages must have in common to compute and send as much."""
    return (
        tuple(model.flops(1, 1)[layers.start : layers.stop]),
        tuple(vocabulary_roles(model.config, layers)),
        crossing(model.config, layers.start),
        crossing(model.config, layers.stop),
    )


_stages = cache(Description.stages)
