"""What the estimates are made from: the hardware, the run, and one way to lay it out."""

import json
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

from manyheads.backends.gpus import GPUS, Gpu, find_gpu, flash_obstacle
from manyheads.config.model import LayerSpec
from manyheads.config.resolved import ModelSpec
from manyheads.config.schema import Config
from manyheads.data.manifest import MANIFEST_FILE, Manifest
from manyheads.errors import UserError
from manyheads.model.description import Description, describe
from manyheads.model.layers import Layer
from manyheads.model.losses.base import Loss
from manyheads.model.structure import crossing, stack_sizes, vocabulary_roles
from manyheads.optim.update_rule import UpdateRule, trained_share
from manyheads.parallel.timetable import Schedule
from manyheads.planner.rates import Rates, read_rates
from manyheads.ranks.layout import Layout, expected_vocab_size

NEWS_SENTENCE = 28  # tokens, assumed until the data is prepared
LONG_EXAMPLE = 4096  # tokens, from which a search tries the ways to fit long examples
_LABELS = 100  # likewise
_RESERVED_GIB = 2  # for CUDA's context and NCCL's buffers
_USABLE = 0.92  # of the rest, after the allocator's fragments


@dataclass(frozen=True)
class Hardware:
    """The machines to plan for: a kind of GPU, its count in a node, the network, and the rates that they achieve."""

    gpu: Gpu
    gpus_per_node: int = 8
    network_bandwidth: float = 25  # GB/s each way, for each GPU, between nodes
    rates: Rates = field(default_factory=Rates)

    @classmethod
    def of(
        cls,
        name: str | None,
        memory: float | None,
        gpus_per_node: int,
        link: float | None = None,
        network: float | None = None,
    ) -> Self:
        """Return the hardware with the named GPU. `memory` in GiB, and `link` and `network` in GB/s, replace its
        figures.

        A GPU of an unknown kind needs its memory given, and is taken to be as fast as an A100.
        """
        known = find_gpu(name or "")
        if not known and not memory:
            raise UserError(f"name one of the GPUs {', '.join(GPUS)}, or give the GPU's memory in GiB")
        gpu = known or GPUS["a100"]._replace(has_fp8=True)  # if it has none, the job says so as it starts
        gpu = gpu._replace(memory=memory or gpu.memory, link_bandwidth=link or gpu.link_bandwidth)
        return cls(gpu, gpus_per_node, network or cls.network_bandwidth)

    @classmethod
    def measured(
        cls,
        path: Path,
        name: str | None,
        memory: float | None,
        gpus_per_node: int,
        link: float | None = None,
        network: float | None = None,
    ) -> Self:
        """Return the GPU of a file of rates, with those rates. They say nothing of another kind, so that is refused."""
        file = read_rates(path)
        of_file = cls.of(file.gpu, memory or file.gpu_memory, gpus_per_node, link, network)
        if name is None:
            return replace(of_file, rates=file.rates)
        named = cls.of(name, memory, gpus_per_node, link, network)
        if (named.gpu.teraflops, named.gpu.memory_bandwidth) != (of_file.gpu.teraflops, of_file.gpu.memory_bandwidth):
            raise UserError(
                f"{path} was measured on {file.gpu}, which is not --gpu {name}. Leave out --gpu to plan for the "
                "file's GPU, or leave out --rates"
            )
        return replace(named, rates=file.rates)

    @property
    def usable_bytes(self) -> float:
        """The bytes of one GPU's memory that tensors can fill."""
        return (self.gpu.memory - _RESERVED_GIB) * _USABLE * 2**30


@dataclass(frozen=True, eq=False)
class Workload:
    """A run as the planner sees it, whatever its layout: the model, the data's sizes, and the number format."""

    config: Config
    spec: ModelSpec
    manifest: Manifest | None
    number_bytes: int  # of a weight or an activation, in the working precision
    has_flash: bool  # or on a CPU, our kernel for packed tokens
    on_gpu: bool
    kept: dict[str, Any]  # the values that the user set, by their fields in `Candidate`

    @classmethod
    def of(cls, config: Config, gpu: Gpu | None, keeps_settings: bool = True) -> Self:
        """Return a config's workload on this GPU, or on a CPU if it is None. Refuse a precision that the GPU lacks.

        Unless it `keeps_settings`, a search may change even the keys of the layout that the config sets.
        """
        manifest = Manifest.of(config.data_dir) if (config.data_dir / MANIFEST_FILE).exists() else None
        if manifest:
            label_count = len(manifest.labels)
        elif config.data.labels:
            label_count = len(config.data.labels)
        else:
            label_count = _LABELS if config.task.cls.has_labels else 0
        model = config.model
        precision = config.train.precision
        is_fp32 = precision == "fp32" or (precision == "auto" and gpu is None)
        if gpu and precision == "bf16" and not gpu.is_ampere_or_later:
            raise UserError("this GPU has no bf16: set train.precision=fp16")
        if gpu and config.train.fp8 and not gpu.has_fp8:
            raise UserError("this GPU has no fp8: set train.fp8=false")
        device_has_flash = gpu is None or (gpu.is_ampere_or_later and not is_fp32)
        has_flash = device_has_flash and not (flash_obstacle(model) or model.global_tokens or model.random_blocks)
        return cls(
            config=config,
            spec=config.resolved_model(label_count),
            manifest=manifest,
            number_bytes=4 if is_fp32 else 2,
            has_flash=has_flash,
            on_gpu=gpu is not None,
            kept=_kept_values(config) if keeps_settings else {},
        )

    @property
    def kept_settings(self) -> list[str]:
        """The keys that the user set, as overrides."""
        return [_override(key, value) for key, value in self.kept.items()]

    @cached_property
    def vocab_size(self) -> int:
        """The size of the vocabulary that the run has, or will learn."""
        return expected_vocab_size(self.config)

    @cached_property
    def layer_kinds(self) -> set["LayerKind"]:
        """The kinds of layer that the model has."""
        return set(map(LayerKind.of, self.spec.layers))

    @cached_property
    def layer_class(self) -> type[Layer]:
        """The class of its layers, which says what they keep for the backward pass."""
        return self.spec.layers[0].kind.cls

    @cached_property
    def positions_act_on(self) -> str:
        """What the position encoding is applied to, such as `scores` or `queries_and_keys`."""
        return self.spec.positions.cls.acts_on

    @cached_property
    def model(self) -> Description:
        """The model's shapes, counts of parameters and arithmetic, known without building it."""
        return describe(self.spec, self.vocab_size)

    @cached_property
    def optimizer_bytes(self) -> float:
        """The mean bytes of optimizer state for each parameter of the model."""
        state = sum(self.rule.state_size(name, placement) for name, placement in self.model.placements.items())
        return 4 * state / self.model.parameter_count()

    @cached_property
    def _whole_matrices(self) -> dict[str, int]:
        """The size of one matrix of each parameter whose matrices the optimizer takes whole, by parameter name."""
        return {
            name: math.prod(placement.matrices[1:])
            for name, placement in self.model.placements.items()
            if not self.rule.is_frozen(name, placement) and self.rule.treatment(name, placement).is_whole
        }

    @cached_property
    def trained_share(self) -> float:
        """The fraction of the parameters that are not frozen. It is taken to be the same on every rank."""
        return trained_share(self.config.train, self.model.placements)

    @cached_property
    def largest_whole(self) -> int:
        """The count of parameters in the largest matrix that the optimizer takes whole, or 0 if it takes none."""
        return max(self._whole_matrices.values(), default=0)

    @cached_property
    def whole_share(self) -> float:
        """The fraction of the parameters that lie in matrices which the optimizer takes whole."""
        return sum(math.prod(self.model.shapes[name]) for name in self._whole_matrices) / self.model.parameter_count()

    @cached_property
    def rule(self) -> UpdateRule:
        """The rule by which the optimizer updates each parameter."""
        return UpdateRule(self.config.optimizer, self.config.model, self.config.train)

    @cached_property
    def loss(self) -> Loss:
        """The run's training loss."""
        return self.config.train.loss.build(self.config.train)

    @cached_property
    def teacher(self) -> Description | None:
        """The description of the model that the loss distils from, if there is one."""
        return self.loss.teacher()

    @cached_property
    def lengths(self) -> tuple[float, float]:
        """The mean tokens that the encoder and the decoder read of an example."""
        return (0, sum(self.stored_lengths)) if self.spec.is_prompted else self.stored_lengths

    @cached_property
    def copies(self) -> float:
        """The tokens that the model reads for each that a batch counts, with the loss's copies and any prompts."""
        return self.loss.copies * max(self.lengths) / max(self.stored_lengths)

    @cached_property
    def step_tokens(self) -> int:
        """The tokens of a step as a batch counts them. Samples are taken to be as long as their references."""
        return self.config.train.batch_tokens * self.loss.samples

    @cached_property
    def stored_lengths(self) -> tuple[float, float]:
        """The mean tokens of a source and of a target sentence. They are assumed until the data is prepared."""
        if manifest := self.manifest:
            return manifest.source_tokens / manifest.examples, manifest.target_tokens / manifest.examples
        if not (self.spec.encoder_layers or self.spec.is_prompted):
            return 0, self.config.data.max_length
        data = self.config.data
        length = data.max_length if data.max_length >= LONG_EXAMPLE else NEWS_SENTENCE
        return length + data.context * data.context_share, length

    @cached_property
    def longest(self) -> int:
        """The most tokens on one side of an example."""
        return self.manifest.longest if self.manifest else self.config.data.longest_source

    @property
    def has_long_examples(self) -> bool:
        return self.longest >= LONG_EXAMPLE

    @cached_property
    def step_flops(self) -> float:
        """The model's arithmetic in a step, with no recomputation."""
        examples = self.copies * self.step_tokens / max(self.lengths)
        return (2 + self.trained_share) * examples * sum(self.model.flops(*self.stored_lengths))

    def gpu_hours(self, candidate: "Candidate", step_seconds: float) -> float:
        """Return the GPU-hours that the whole run takes, if each step takes this long."""
        return step_seconds * self.config.train.steps * candidate.gpus / 3600

    def passes(self, candidate: "Candidate") -> int:
        """Return the count of micro-batches that each data rank runs in a step."""
        return math.ceil(self.step_tokens / candidate.data / candidate.micro_batch_tokens)

    def pass_tokens(self, candidate: "Candidate") -> float:
        """Return one context rank's tokens of a micro-batch's longer side, with the copies that the loss asks for."""
        tokens = self.step_tokens / candidate.data / self.passes(candidate)
        if self.has_long_examples:  # no pass has less than one
            tokens = max(tokens, *self.stored_lengths)
        return self.copies * tokens / candidate.context

    def most_pass_tokens(self, candidate: "Candidate") -> float:
        """Return `pass_tokens`, or those of the longest example if that has more."""
        longest = self.copies * self.longest / candidate.context if self.has_long_examples else 0
        return max(self.pass_tokens(candidate), longest)

    def shares(self, candidate: "Candidate") -> list["Share"]:
        """Return the part of the model that each rank of the pipeline has, by rank."""
        return _shares(self.model, candidate.tensor, candidate.pipeline, candidate.virtual_stages, candidate.cuts)

    def distinct_shares(self, candidate: "Candidate") -> dict["Share", int]:
        """Return the first of each set of a pipeline's ranks that do the same work, with the count of that set.

        Most of a long pipeline's ranks are alike. The first has most passes in flight, and so needs most memory.
        """
        if candidate.activation_gib:  # the passes in flight then decide what a rank recomputes
            return dict.fromkeys(self.shares(candidate), 1)
        return _distinct_shares(
            self.model, candidate.tensor, candidate.pipeline, candidate.virtual_stages, candidate.cuts
        )


class Candidate(NamedTuple):
    """One way to run a workload: values for the `parallel` keys, and for `train.micro_batch_tokens`."""

    tensor: int
    pipeline: int
    data: int
    zero: int
    offload: bool = False
    activation_checkpointing: bool = False
    micro_batch_tokens: int = 0
    expert: int = 1
    sequence: bool = False
    virtual_stages: int = 1
    shard_group: int | None = None
    activation_gib: float | None = None
    context: int = 1
    zero_bubble: bool = False
    activation_offload: bool = False
    cuts: tuple[int, ...] | None = None

    @classmethod
    def of(cls, config: Config, data: int) -> Self:
        """Return the candidate that a config spells out, with this count of data ranks."""
        settings = config.parallel.model_dump(include=set(cls._fields))
        settings.update(data=data, cuts=tuple(settings["cuts"]) if settings["cuts"] else None)
        return cls(**settings, micro_batch_tokens=config.train.micro_batch_tokens)

    @property
    def layout(self) -> Layout:
        return Layout(self.tensor, self.pipeline, self.data, self.context)

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline * self.gradient_ranks

    @property
    def gradient_ranks(self) -> int:
        """The count of data and context ranks, which sum their gradients."""
        return self.data * self.context

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.pipeline, self.virtual_stages, self.zero_bubble)

    @property
    def shards(self) -> int:
        """The count of ranks between which ZeRO divides a weight."""
        return self.shard_group or self.gradient_ranks

    def overrides(self, config: Config) -> list[str]:
        """Return the `key=value` words that give the config this candidate's settings.

        The keys from `expert` on are left out where both this and the config have their defaults.
        """
        configured = self.of(config, self.data)
        optional = self._fields[self._fields.index("expert") :]
        overrides = []
        for key, value in self._asdict().items():
            is_needless = key in optional and value == getattr(configured, key) == self._field_defaults[key]
            if not is_needless:
                overrides.append(_override(key, value))
        return overrides

    def applied_to(self, config: Config) -> Config:
        """Return a copy of the config with this candidate's settings, and with `parallel.auto` off."""
        settings = self._asdict() | {"auto": False, "cuts": self.cuts and list(self.cuts)}
        train = config.train.model_copy(update={"micro_batch_tokens": settings.pop("micro_batch_tokens")})
        return config.model_copy(update={"train": train, "parallel": config.parallel.model_copy(update=settings)})


def _override(key: str, value: Any) -> str:
    """Return a field of `Candidate` as a `key=value` that a shell takes as one word."""
    section = "train" if key == "micro_batch_tokens" else "parallel"
    return f"{section}.{key}={json.dumps(value, separators=(',', ':'))}"


def _kept_values(config: Config) -> dict[str, Any]:
    """Return the fields of `Candidate` that the config sets, even to their defaults. `data: auto` sets none."""
    chosen = set(config.parallel.model_fields_set)
    if "micro_batch_tokens" in config.train.model_fields_set:
        chosen.add("micro_batch_tokens")
    data = config.parallel.data
    if data == "auto":
        chosen.discard("data")
        data = 1
    return {key: value for key, value in Candidate.of(config, data)._asdict().items() if key in chosen}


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
def _shares(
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
def _distinct_shares(
    model: Description, tensor: int, pipeline: int, virtual_stages: int, cuts: tuple[int, ...] | None
) -> dict[Share, int]:
    """Return the first of each set of ranks' shares that are alike, with the count of that set."""
    alike: dict[tuple, list[Share]] = {}
    for share in _shares(model, tensor, pipeline, virtual_stages, cuts):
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
