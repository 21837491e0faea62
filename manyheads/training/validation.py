"""The validation loss and scores of the model in training. Each example counts once, on any layout."""

import math
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch

from manyheads.checkpoint.progress import Validation
from manyheads.config.score import ScoreConfig
from manyheads.data.loader.stream import share_examples
from manyheads.data.manifest import VALID_FILE, HeldOut
from manyheads.decoding.ensemble import Ensemble
from manyheads.tasks.base import Scored
from manyheads.training.attention_maps import AttentionMap, attention_maps
from manyheads.training.trainer import Trainer


class Samples(NamedTuple):
    answers: str
    attention: dict[str, AttentionMap]


class Validator:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        config = trainer.config
        self._sets = HeldOut.read(config.data_dir / VALID_FILE).by_name()
        self._set = next(iter(self._sets.values()))  # which gives the samples
        self._task = trainer.task.between(*self._set.languages)

    def validate(self, step: int) -> tuple[Validation, Samples]:
        """With several sets, each score is also their mean, which is what ranks the checkpoints."""
        with self._trainer.inference():
            found = {name: (self._loss(each), self._score(each)) for name, each in self._sets.items()}
            samples = self._samples(next(iter(found.values()))[1].answers)
        by_set = {
            name: {"loss": loss} | {key: scores[key] for key in self._trainer.config.scores if key in scores}
            for name, (loss, (_, scores)) in found.items()
        }
        means = {
            key: fmean(each[key] for each in by_set.values() if key in each) for key in next(iter(by_set.values()))
        }
        named = {f"{name}/{key}": value for name, each in by_set.items() if name for key, value in each.items()}
        return Validation(step=step, loss=means.pop("loss"), scores=means | named), samples

    def _samples(self, all_answers: list[str]) -> Samples:
        config = self._trainer.config
        if not config.train.samples:
            return Samples("", {})
        answers = self._task.describe_samples(self._set.rows, all_answers[: config.train.samples])
        if not self._task.target_is_text:
            return Samples(answers, {})
        with self._trainer.inference() as inference:
            return Samples(answers, attention_maps(inference, self._task.tokenizer, *self._set.rows[0][:2]))

    def try_largest_batch(self) -> None:
        count = self._trainer.config.decode.batch_size * self._trainer.grid.data.size
        held_out = max(self._sets.values(), key=lambda each: max(map(len, each.sources)))
        rows = sorted(held_out.rows, key=lambda row: (not all(row[:2]), -len(row[0])))[:count]
        longest = held_out.model_copy(update={"rows": rows})
        with self._trainer.inference():
            self._loss(longest)
            self._score(longest)

    def warn_of_lost_text(self) -> None:
        """Once, and not at each validation."""
        with self._trainer.inference() as inference:
            model = Ensemble([inference], self._task.tokenizer)
            for each in self._sets.values():
                (model.encode if self._task.target_is_text else model.warn_of_unknown)(each.sources, 1)

    def _loss(self, held_out: HeldOut) -> float:
        """The negative log-likelihood of a target token or a label, without label smoothing."""
        config, grid = self._trainer.config, self._trainer.grid
        examples = self._task.between(*held_out.languages).for_scoring(held_out.rows)
        total = torch.zeros((), dtype=torch.float64, device=grid.device)
        with self._trainer.inference() as inference:
            for micro in share_examples(examples, config.train.micro_batch_tokens, grid.data.rank, grid.data.size):
                total += inference.loss(replace(inference.batch(micro), loss=self._task.held_out_loss))
        return grid.world.sum_(total).item() / grid.tensor.size / len(examples.labels)

    def _score(self, held_out: HeldOut) -> Scored:
        config = self._trainer.config
        if not config.train.valid_beam:
            return Scored([], {})
        decode, wanted = config.decode.searching(config.train.valid_beam), self._wanted()
        with self._trainer.inference() as inference:
            return self._task.score(
                Ensemble([inference], self._task.tokenizer, is_quiet=True), held_out, decode, wanted
            )

    def _wanted(self) -> ScoreConfig:
        """TER, tokenised BLEU and intervals are slow, so they wait for the test sets unless they choose the best."""
        config = self._trainer.config
        is_needed = config.train.best_by in ("ter", "tokenised_bleu")
        return config.score if is_needed else ScoreConfig(tokenize=config.score.tokenize, metrics=config.score.metrics)


def validation_metrics(validation: Validation) -> dict[str, float]:
    metrics = {"loss": validation.loss, **validation.scores, "perplexity": math.exp(min(validation.loss, 100))}
    return {f"valid/{name}": value for name, value in metrics.items()}
