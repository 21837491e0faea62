"""A micro-batch as tensors. Tokens are packed end to end: only attention knows where sentences start."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.backends.generic import Backend
from manyheads.backends.noise import Noise
from manyheads.config.model import ModelConfig
from manyheads.config.resolved import ModelSpec
from manyheads.data.examples import Examples, Sentences, positions
from manyheads.data.links import LINKS
from manyheads.data.loader.stream import ONE_OF_EACH, MicroBatch, StepCounts
from manyheads.data.tokenizers.base import START_TOKENS, UNK
from manyheads.model.attention.guide import Guide
from manyheads.model.attention.sdpa import AttentionBackend, AttentionBuilder, ByWindow
from manyheads.model.aux_losses import RunningSums, TakesAuxLosses
from manyheads.model.losses.base import Loss, Output
from manyheads.parallel.context import UNDIVIDED, Division
from manyheads.parallel.group import Group

_PAPERS = ModelConfig()


@dataclass(frozen=True)
class Tokens(TakesAuxLosses):
    """One side of a micro-batch. A layer adds to the loss with `add_loss`, and to the logs with `log`."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]: places within sentences
    noise: Noise | None = None  # what dropout draws from; none turns it off
    counts: Tensor | None = None  # [tokens]: in decoding, what `Positions.counted_on` has counted for each hypothesis
    # What self-attention is to know of positions, if the model's encoding acts there.
    rotation: Tensor | None = None  # [tokens, d_k]
    bias: Tensor | None = None  # [heads, ...]: as `AttentionBackend.distances` lays out queries and keys
    window: int | None = None  # of the layers that an encoding is asked for
    residual_noise: Noise | None = None  # `noise`, for the tokens that this rank has between sublayers
    sums: RunningSums = field(default_factory=RunningSums)
    share: Tensor | float = 1.0  # of each token in a mean over the step; 0 in a dummy batch
    sentences: Sentences | None = None  # on the host
    guide: Guide | None = None  # the given alignments of a target
    shared: list[Tensor] = field(default_factory=list)  # a place in which a stage's layers may leave tensors
    division: Division = UNDIVIDED  # between the ranks of a context group
    whole: "Tokens | None" = None  # all the tokens, if these are only one rank's

    @classmethod
    def of(
        cls, side: Sentences, backend: Backend, offset: int = 0, noise: tuple[int, int] | None = None, **more: Any
    ) -> Self:
        """Put one side's sentences on the device. `more` has values for the other fields.

        `noise` is the seed and the step, and `offset` the tokens before these in the step's whole batch.
        """
        ids = to_device(side.tokens.astype(np.int64), backend.device)
        places = to_device(positions(side.lengths), backend.device)
        if not noise:
            return cls(ids, places, sentences=side, **more)
        # A compiled layer would be compiled again for a static batch, if only that had the mask.
        is_real = torch.ones_like(ids, dtype=torch.bool) if backend.compiles else None
        return cls(ids, places, backend.noise(*noise, offset, len(ids)), sentences=side, is_real=is_real, **more)

    @property
    def count(self) -> int:
        return self.ids.shape[0]

    @property
    def is_step(self) -> bool:
        """Whether these are the newest token of each hypothesis in decoding, and not whole sentences."""
        return self.sentences is None

    @property
    def lengths(self) -> np.ndarray:
        """The count of tokens in each sentence, on the host. In a step of decoding, each hypothesis has one."""
        return np.ones(self.count, np.int64) if self.sentences is None else self.sentences.lengths

    @property
    def first_of_sentence(self) -> Tensor:
        """For each token, the index of its sentence's first token."""
        return torch.arange(self.count, device=self.ids.device) - self.positions

    @property
    def own_count(self) -> int:
        """The count of tokens that this rank has, of a side that a context group may divide."""
        return self.division.counts[self.division.group.rank] if self.division.counts else self.count

    def own(self) -> "Tokens":
        """Return this rank's tokens, of a side that a context group may divide."""
        if not self.division.counts:
            return self
        run = self.division.own
        return replace(
            self,
            ids=self.ids[run],
            positions=self.positions[run],
            noise=self.noise and self.noise.of_run(run),
            rotation=None if self.rotation is None else self.division.own_rows(self.rotation),
            is_real=None if self.is_real is None else self.is_real[run],
            whole=replace(self, rotation=None),
        )

    def noise_of_shard(self, group: Group) -> Noise | None:
        """Return the noise for this rank's share of the tokens, when the group's ranks divide them."""
        if self.noise and group.size > 1:
            return self.noise.of_shard(group.rank, group.size, self.count)
        return self.noise


@dataclass(frozen=True)
class Pooling:
    """An encoder's output as one vector for each label: the mean over its span, or its span's first."""

    tokens: Tensor  # those of each span in turn
    labels: Tensor  # the label that each of them is for
    sizes: Tensor  # [labels, 1]

    @classmethod
    def of(cls, examples: Examples, device: torch.device, kind: str) -> Self:
        """Return the pooling for these examples' labelled spans. With `kind="first"`, only first tokens count."""
        _, starts, stops = examples.target.tokens.astype(np.int64).T
        stops = starts + 1 if kind == "first" else stops
        firsts = np.repeat(examples.source.starts, examples.target.lengths) + starts
        sizes = stops - starts
        tokens = np.repeat(firsts, sizes) + positions(sizes)
        labels = np.repeat(np.arange(len(sizes)), sizes)
        return cls(to_device(tokens, device), to_device(labels, device), to_device(sizes[:, None], device))

    def __call__(self, x: Tensor) -> Tensor:
        """Return the mean of each label's tokens: [source tokens, d_model] -> [labels, d_model]."""
        chosen = x.index_select(0, self.tokens).to(torch.promote_types(x.dtype, torch.float32))
        means = chosen.new_zeros(len(self.sizes), x.shape[1]).index_add(0, self.labels, chosen) / self.sizes
        return means.to(x.dtype)


@dataclass(frozen=True)
class Batch:
    """A micro-batch on the device, with the attention backends and the loss that the model runs it with.

    A side that the model lacks has no tokens and no attention backend. A decoder alone reads any source as a prompt
    before its target, so `target` then has the tokens of both.
    """

    examples: Examples
    source: Tokens
    target: Tokens  # the decoder's input: the labels shifted right, behind a start token
    labels: Tensor
    encoder_sdpa: ByWindow
    decoder_sdpa: ByWindow
    cross_sdpa: AttentionBackend | None
    pooling: Pooling | None  # in place of a decoder
    loss: Callable[[Output], Tensor]
    loss_share: Tensor | float  # the factor that makes what `loss` returns a part of the step's mean
    label_share: Tensor | float  # of each label in a mean over the step
    sums: RunningSums
    mean_label_weight: float = 1.0  # over the whole step
    labels_an_example: float = 1.0  # likewise
    answers: Tensor | None = None  # after prompts: for each label, the token of `target` from which it is predicted
    # Under a context split, the loss either has this rank's labels, or is given every rank's states.
    own_labels: slice | None = None
    label_division: Division = UNDIVIDED

    @classmethod
    def of(
        cls,
        micro: MicroBatch,
        attention: AttentionBuilder,
        noise: tuple[int, int] | None = None,
        loss: Callable[[Output], Tensor] = Output.cross_entropy,
        step: StepCounts = ONE_OF_EACH,
        model: ModelConfig = _PAPERS,
    ) -> Self:
        """Put a micro-batch on the device. `noise` is the seed and the step, or None to turn dropout off."""
        examples = micro.examples
        if not model.encoder_layers and len(examples.source.tokens):
            return cls._after_prompts(micro, attention, noise, loss, step)
        backend = attention.backend
        sums = RunningSums()
        encodes = len(examples.source.tokens) > 0
        decodes = not examples.has_spans
        shifted = shifted_right(examples.target if decodes else Sentences.from_ids([]), model)
        between = attention.plan(np.where([encodes, decodes], examples.lengths, 0))
        source_share, target_share, _ = shares_of(micro, step)
        guide = Guide.of(examples, backend.device) if LINKS in examples.further else None
        return cls(
            examples=examples,
            source=Tokens.of(examples.source, backend, micro.source_offset, noise, sums=sums, share=source_share),
            target=Tokens.of(shifted, backend, micro.target_offset, noise, sums=sums, share=target_share, guide=guide),
            labels=to_device(examples.labels.astype(np.int64), backend.device),
            encoder_sdpa=attention.by_window(between, side=0, causal=False) if encodes else {},
            decoder_sdpa=attention.by_window(between, side=1, causal=True) if decodes else {},
            cross_sdpa=between(1, 0, False) if encodes and decodes else None,
            pooling=None if decodes else Pooling.of(examples, backend.device, model.pooling),
            sums=sums,
            **_for_the_loss(loss, micro, step),
        )

    @classmethod
    def _after_prompts(
        cls,
        micro: MicroBatch,
        attention: AttentionBuilder,
        noise: tuple[int, int] | None,
        loss: Callable[[Output], Tensor],
        step: StepCounts,
    ) -> Self:
        """Return the batch of a decoder that reads each source and then its target. Only targets get logits.

        A target's last token is read too, for nothing, so that a token's offset in the step is a plain sum.
        """
        examples = micro.examples
        backend = attention.backend
        sums = RunningSums()
        texts = examples.end_to_end()
        between = attention.plan(Examples.from_targets(texts).lengths)
        share = 0.0 if micro.is_dummy else 1 / (step.source_tokens + step.labels)
        return cls(
            examples=examples,
            source=Tokens.of(Sentences.from_ids([]), backend),
            target=Tokens.of(texts, backend, micro.source_offset + micro.target_offset, noise, sums=sums, share=share),
            labels=to_device(examples.labels.astype(np.int64), backend.device),
            encoder_sdpa={},
            decoder_sdpa=attention.by_window(between, side=1, causal=True),
            cross_sdpa=None,
            pooling=None,
            sums=sums,
            answers=to_device(places_of_answers(examples), backend.device),
            **_for_the_loss(loss, micro, step),
        )

    @property
    def token_counts(self) -> tuple[int, int]:
        """The counts of source tokens and of target tokens that this rank has."""
        return self.source.own_count, self.target.own_count


def places_of_answers(examples: Examples) -> np.ndarray:
    """Return the token from which each label is predicted, where each source and its target are one sequence."""
    last_of_prompts = examples.lengths.sum(axis=1).cumsum() - examples.target.lengths - 1
    return np.repeat(last_of_prompts, examples.target.lengths) + positions(examples.target.lengths)


def _for_the_loss(loss: Callable[[Output], Tensor], micro: MicroBatch, step: StepCounts) -> dict[str, Any]:
    """Return the fields of a `Batch` that make its loss, and what that logs, a part of the step's means."""
    _, label_share, example_share = shares_of(micro, step)
    is_by_example = isinstance(loss, Loss) and loss.mean_over == "examples"
    return {
        "loss": loss,
        "loss_share": example_share if is_by_example else label_share / step.mean_label_weight,
        "label_share": label_share,
        "mean_label_weight": step.mean_label_weight,
        "labels_an_example": step.labels / step.examples,
    }


def shifted_right(labels: Sentences, model: ModelConfig) -> Sentences:
    """Return the decoder's input for these labels: each sentence without its last token, behind a start token."""
    shifted = Sentences(np.roll(labels.tokens, 1), labels.lengths)
    lasts = labels.tokens[labels.starts + labels.lengths - 1]
    shifted.tokens[labels.starts] = START_TOKENS.get(model.start_token, lasts)
    return shifted


def shares_of(micro: MicroBatch, step: StepCounts) -> list[float]:
    """Return the weight of one source token, of one label and of one example, in a mean over the step."""
    return [0.0 if micro.is_dummy else 1 / (count or 1) for count in (step.source_tokens, step.labels, step.examples)]


def dummy_examples(model: ModelSpec, lengths: Sequence[tuple[int, int]]) -> Examples:
    """Return examples with at most these lengths of source and target, to try a model's shapes and its memory."""
    if not model.decoder_layers:
        return Examples.from_labelled(
            ([UNK] * (source - 1), [(0, place, place + 1) for place in range(min(source, target))])
            for source, target in lengths
        )
    sources = [[UNK] * (source - 1) for source, _ in lengths]
    targets = [[UNK] * (target - 1) for _, target in lengths]
    examples = Examples.from_ids(sources, targets)
    return examples if model.encoder_layers or model.is_prompted else Examples.from_targets(examples.target)
