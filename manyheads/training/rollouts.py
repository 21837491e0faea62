"""The step source that samples: each rank draws outputs for its share of a step's sources, and has them scored.

A sample's random numbers follow from the seed, the step and its example's offset in the step, so not from the layout.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from manyheads.backends.noise import noise_key
from manyheads.config.decode import DecodeConfig
from manyheads.config.train import TrainConfig
from manyheads.data.examples import CORPUS, LABEL_WEIGHTS, REFERENCE, Examples, Sentences, positions
from manyheads.data.loader.stream import MicroBatch, StepCounts, StepData, share_examples
from manyheads.data.manifest import HeldOut
from manyheads.data.tokenizers.base import Frame, Tokenizer
from manyheads.decoding.ensemble import Ensemble
from manyheads.metrics.rewards import Rewards
from manyheads.optim.update_rule import START
from manyheads.parallel.watchdog import patiently
from manyheads.training.grpo import ADVANTAGE, REWARD, Grpo
from manyheads.training.policy import LoopPolicy
from manyheads.training.step_sources import Step, StepSource

if TYPE_CHECKING:
    from manyheads.training.trainer import Trainer

_Languages = tuple[str | None, str | None]


class _Drawn(NamedTuple):
    """The samples for some sources in one pair of languages."""

    places: list[int]  # of the sources, among this rank's
    languages: _Languages
    sources: list[list[int]]  # without their frames, as the next two are
    references: list[list[int]]
    outputs: list[list[int]]  # each source's in turn
    limits: list[int]  # of each source's outputs


class Rollouts(StepSource):
    """The maker of a step's batches from the model's own samples, each with its reward and its advantage."""

    def __init__(self, trainer: "Trainer", loss: Grpo) -> None:
        super().__init__(trainer)
        self._loss = loss
        self._rewards: dict[str | None, Rewards] = {}  # by language

    def stored_tokens(self, train: TrainConfig) -> int:
        """Return a whole step's tokens, so that each rank gets one run of neighbouring examples."""
        return train.batch_tokens

    def ahead(self, step: Step, data: StepData) -> Step:
        return step._replace(stored=data)

    def completed(self, step: Step) -> Step:
        if not step.stored:
            return step
        trainer = self.trainer
        (stored,) = step.stored.micro_batches
        drawn = self._draw(stored, step.number)
        self.shown = ""
        scored = Examples.join([self._scored(part) for part in drawn])
        places = np.repeat([place for part in drawn for place in part.places], self._loss.samples)
        micro_batches, counts = self._cut(scored.take(places.argsort(kind="stable")), stored.is_dummy)
        if self._loss.settings.beta or LoopPolicy(trainer.plan).logs(step.number):
            micro_batches = self._with_reference(micro_batches)
        batches = [trainer.batch(micro, step.number, counts) for micro in micro_batches]
        return step._replace(batches=batches, target_tokens=counts.labels, stored=None)

    def _draw(self, stored: MicroBatch, step: int) -> list[_Drawn]:
        """Sample for all this rank's sources, in as many batches on every rank."""
        trainer = self.trainer
        decode = self._decode(step)
        examples = stored.examples
        offsets = stored.target_offset + examples.target.starts
        batches = self._batches(examples, decode.batch_size)
        most = max(trainer.grid.data.gather(len(batches)))
        drawn = []
        with trainer.inference(weights=None) as inference:
            for languages, places in batches + batches[-1:] * (most - len(batches)):  # ZeRO 3 needs all to take part
                model = Ensemble([inference], trainer.task.between(*languages).tokenizer, is_quiet=True)
                sources = _unframed(examples.source, places, model.tokenizer.frame("source"))
                references = _unframed(examples.target, places, model.tokenizer.frame("target"))
                lists = model.hypotheses(sources, offsets[places].tolist(), decode, self._loss.samples)
                outputs = []
                for hypotheses in lists:  # a model that has diverged gives fewer
                    outputs += sorted([ids for ids, _ in hypotheses] + [[]] * (self._loss.samples - len(hypotheses)))
                outputs = trainer.grid.context.from_first(outputs.copy)  # which must all train on the same
                drawn.append(_Drawn(places, languages, sources, references, outputs, model.limits(sources, decode)))
        return drawn[: len(batches)]

    def _decode(self, step: int) -> DecodeConfig:
        """Return the settings of one step's sampling. Only the limits on its length are those of `decode`."""
        config = self.trainer.config
        longest = config.data.max_length - 1
        return DecodeConfig(
            temperature=self._loss.settings.temperature,
            seed=noise_key(config.seed, step),
            max_extra_tokens=config.decode.max_extra_tokens,
            max_tokens=min(config.decode.max_tokens or longest, longest),
            batch_size=config.decode.batch_size,
        )

    def _batches(self, examples: Examples, size: int) -> list[tuple[_Languages, list[int]]]:
        """Return the examples' places in batches, each in one pair of languages and of like lengths."""
        data = self.trainer.config.data
        by_languages: dict[_Languages, list[int]] = {}
        for place in examples.source.lengths.argsort(kind="stable").tolist():
            languages = data.languages_of(data.train[int(examples.further[CORPUS].tokens[place])])
            by_languages.setdefault(languages, []).append(place)
        return [
            (languages, places[start : start + size])
            for languages, places in by_languages.items()
            for start in range(0, len(places), size)
        ]

    def _scored(self, drawn: _Drawn) -> Examples:
        """Return a batch's samples as examples, with their rewards, their advantages and their labels' weights."""
        grid = self.trainer.grid
        count = self._loss.samples
        tokenizer = self.trainer.task.between(*drawn.languages).tokenizer
        with patiently():  # one rank of each copy of the model scores, since a metric may be slow or may vary
            on_one_stage = partial(grid.pipeline.from_first, partial(self._rewards_of, drawn, tokenizer))
            rewards, by_metric = grid.context.from_first(partial(grid.tensor.from_first, on_one_stage))
        frames = tokenizer.frame("source"), tokenizer.frame("target")
        examples = Examples.from_ids([ids for ids in drawn.sources for _ in range(count)], drawn.outputs, frames)

        # The model did not choose a frame's tokens, nor the end of an output that has reached its limit.
        lengths = examples.target.lengths
        places = positions(lengths) - len(frames[1].before)
        chosen = np.minimum([len(ids) + 1 for ids in drawn.outputs], np.repeat(drawn.limits, count) - 1)
        weights = (places >= 0) & (places < np.repeat(chosen, lengths))
        numbers = {REWARD: rewards, ADVANTAGE: self._loss.advantages(rewards.reshape(-1, count)).ravel()}
        if len(by_metric) > 1:
            numbers |= {f"{REWARD}/{name}": scores for name, scores in by_metric.items()}
        arrays = {name: Sentences(values.astype(np.float32), np.ones_like(lengths)) for name, values in numbers.items()}
        return examples.with_arrays(**arrays, **{LABEL_WEIGHTS: Sentences(weights.astype(np.float32), lengths)})

    def _rewards_of(self, drawn: _Drawn, tokenizer: Tokenizer) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Score a batch's samples as text. The step's first source is kept to be shown."""
        config = self.trainer.config
        count = self._loss.samples
        lang = drawn.languages[1]
        if lang not in self._rewards:
            self._rewards[lang] = Rewards(self._loss.settings.rewards, lang, config.score)
        texts = HeldOut(rows=[(tokenizer.spelling(ids),) for ids in drawn.sources], target_lang="")
        plain = texts.plain_sources(config.data.prefix, {*config.data.tags, *tokenizer.tags})
        sources = texts.sources if tokenizer.keeps_spacing else plain
        references = [tokenizer.decode(ids) for ids in drawn.references]
        outputs = [tokenizer.decode(ids) for ids in drawn.outputs]
        repeated = ([text for text in side for _ in range(count)] for side in (sources, references))
        rewards, by_metric = self._rewards[lang](next(repeated), outputs, next(repeated))
        best_first = sorted(zip(rewards[:count], outputs, strict=False), reverse=True)
        lines = [f"source:     {sources[0]}", f"reference:  {references[0]}"]
        self.shown = self.shown or "\n".join([*lines, *(f"{reward:<12.2f}{text}" for reward, text in best_first)])
        return rewards, by_metric

    def _cut(self, examples: Examples, is_dummy: bool) -> tuple[list[MicroBatch], StepCounts]:
        """Return this rank's samples as micro-batches, as many on every rank, and the whole step's counts."""
        data = self.trainer.grid.data
        dummy = MicroBatch(examples.between(0, 1), is_dummy=True)
        parts = [] if is_dummy else share_examples(examples, self.trainer.config.train.micro_batch_tokens, 0, 1)
        own = [*examples.lengths.sum(axis=0), len(examples), examples.label_totals.sum(), len(parts)]
        by_rank = np.array(data.gather([0 if is_dummy else int(count) for count in own]))
        source_offset, target_offset = by_rank[: data.rank, :2].sum(axis=0).tolist()
        source_tokens, labels, samples, chosen, _ = by_rank.sum(axis=0).tolist()
        micro_batches = [
            replace(
                part, source_offset=part.source_offset + source_offset, target_offset=part.target_offset + target_offset
            )
            for part in parts
        ]
        micro_batches += [dummy] * (by_rank[:, -1].max() - len(parts))
        return micro_batches, StepCounts(source_tokens, labels, samples, chosen / labels or 1.0)

    def _with_reference(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Return the micro-batches with each label's log-probability under the weights that the run began with."""
        completed = []
        with self.trainer.inference(weights=START) as inference:
            for micro in micro_batches:
                values = inference.tempered_log_probabilities(inference.batch(micro), self._loss.settings.temperature)
                reference = Sentences(values.cpu().numpy(), micro.examples.target.lengths)
                completed.append(replace(micro, examples=micro.examples.with_arrays(**{REFERENCE: reference})))
        return completed


def _unframed(side: Sentences, places: list[int], frame: Frame) -> list[list[int]]:
    """Return the ids of the sentences at these places, without their frame."""
    starts = side.starts[places] + len(frame.before)
    counts = side.lengths[places] - frame.size
    return [side.tokens[start : start + count].tolist() for start, count in zip(starts, counts, strict=True)]
