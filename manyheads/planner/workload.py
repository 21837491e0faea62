"""The run that the estimates are made for, whatever its layout."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from manyheads.backends.gpus import Gpu, flash_obstacle
from manyheads.config.resolved import ModelSpec
from manyheads.config.schema import Config
from manyheads.data.manifest import MANIFEST_FILE, Manifest
from manyheads.data.tokenizers.expected import expected_vocab_size
from manyheads.errors import UserError
from manyheads.fitting.corpus_size import NEWS_SENTENCE
from manyheads.model.description import Description, describe
from manyheads.model.layers import Layer
from manyheads.model.losses.base import Loss
from manyheads.optim.update_rule import UpdateRule, trained_share
from manyheads.planner.candidate import Candidate, as_override, kept_values
from manyheads.planner.shares import LayerKind, Share, distinct_shares_of, shares_of

LONG_EXAMPLE = 4096  # tokens, from which a search tries the ways to fit long examples
_LABELS = 100  # assumed until the data is prepared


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
            kept=kept_values(config) if keeps_settings else {},
        )

    @property
    def kept_settings(self) -> list[str]:
        """The keys that the user set, as overrides."""
        return [as_override(key, value) for key, value in self.kept.items()]

    @cached_property
    def vocab_size(self) -> int:
        """The size of the vocabulary that the run has, or will learn."""
        return expected_vocab_size(self.config)

    @cached_property
    def layer_kinds(self) -> set[LayerKind]:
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

    def gpu_hours(self, candidate: Candidate, step_seconds: float) -> float:
        """Return the GPU-hours that the whole run takes, if each step takes this long."""
        return step_seconds * self.config.train.steps * candidate.gpus / 3600

    def passes(self, candidate: Candidate) -> int:
        """Return the count of micro-batches that each data rank runs in a step."""
        return math.ceil(self.step_tokens / candidate.data / candidate.micro_batch_tokens)

    def pass_tokens(self, candidate: Candidate) -> float:
        """Return one context rank's tokens of a micro-batch's longer side, with the copies that the loss asks for."""
        tokens = self.step_tokens / candidate.data / self.passes(candidate)
        if self.has_long_examples:  # no pass has less than one
            tokens = max(tokens, *self.stored_lengths)
        return self.copies * tokens / candidate.context

    def most_pass_tokens(self, candidate: Candidate) -> float:
        """Return `pass_tokens`, or those of the longest example if that has more."""
        longest = self.copies * self.longest / candidate.context if self.has_long_examples else 0
        return max(self.pass_tokens(candidate), longest)

    def shares(self, candidate: Candidate) -> list[Share]:
        """Return the part of the model that each rank of the pipeline has, by rank."""
        return shares_of(self.model, candidate.tensor, candidate.pipeline, candidate.virtual_stages, candidate.cuts)

    def distinct_shares(self, candidate: Candidate) -> dict[Share, int]:
        """Return the first of each set of a pipeline's ranks that do the same work, with the count of that set.

        Most of a long pipeline's ranks are alike. The first has most passes in flight, and so needs most memory.
        """
        if candidate.activation_gib:  # the passes in flight then decide what a rank recomputes
            return dict.fromkeys(self.shares(candidate), 1)
        return distinct_shares_of(
            self.model, candidate.tensor, candidate.pipeline, candidate.virtual_stages, candidate.cuts
        )
