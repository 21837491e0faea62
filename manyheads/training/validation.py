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
    """What a validation shows besides numbers: a few answers as text, and one pair's attention maps by kind."""

    answers: str
    attention: dict[str, AttentionMap]


class Validator:
    """The validation of the model in training on the prepared validation sets. Every rank calls each method."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        config = trainer.config
        self._sets = HeldOut.read(config.data_dir / VALID_FILE).by_name()
        self._set = next(iter(self._sets.values()))  # which gives the samples
        self._task = trainer.task.between(*self._set.languages)

    def validate(self, step: int) -> tuple[Validation, Samples]:
        """Return the model's loss and scores on the validation sets, and some samples.

        With several sets, each score is also their mean, which is what ranks the checkpoints.
        """
        with self._trainer.inference():
            results = {name: (self._loss(rows), self._score(rows)) for name, rows in self._sets.items()}
            _, first_scored = next(iter(results.values()))
            samples = self._samples(first_scored.answers)
        by_set = {}
        for name, (loss, (_, scores)) in results.items():
            by_set[name] = {"loss": loss} | {key: scores[key] for key in self._trainer.config.scores if key in scores}
        means = {}
        for key in dict.fromkeys(key for values in by_set.values() for key in values):
            means[key] = fmean(values[key] for values in by_set.values() if key in values)
        named = {f"{name}/{key}": value for name, values in by_set.items() if name for key, value in values.items()}
        mean_loss = means.pop("loss")
        return Validation(step=step, loss=mean_loss, scores=means | named), samples

    def _samples(self, all_answers: list[str]) -> Samples:
        """Return the first `train.samples` answers of the first set as text, and its first pair's attention maps."""
        config = self._trainer.config
        if not config.train.samples:
            return Samples("", {})
        answers = self._task.describe_samples(self._set.rows, all_answers[: config.train.samples])
        if not (self._task.target_is_text and config.model.encoder_layers):
            return Samples(answers, {})
        with self._trainer.inference() as inference:
            return Samples(answers, attention_maps(inference, self._task.tokenizer, *self._set.rows[0][:2]))

    def try_largest_batch(self) -> None:
        """Validate on one batch of the longest sources, so that a lack of memory shows before training."""
        count = self._trainer.config.decode.batch_size * self._trainer.grid.gradients.size
        held_out = max(self._sets.values(), key=lambda candidate: max(map(len, candidate.sources)))
        rows = sorted(held_out.rows, key=lambda row: (not all(row[:2]), -len(row[0])))[:count]
        documents = [0] * len(rows) if held_out.documents else []
        longest = held_out.model_copy(update={"rows": rows, "rejected": [], "documents": documents})
        with self._trainer.inference():
            self._loss(longest)
            self._score(longest)

    def warn_of_lost_text(self) -> None:
        """Warn of validation sources that are cut or have unknown characters: once, and not at each validation."""
        with self._trainer.inference() as inference:
            model = Ensemble([inference], self._task.tokenizer)
            for held_out in self._sets.values():
                if self._task.target_is_text:
                    model.encode(held_out.sources, first_line=1)
                else:
                    model.warn_of_unknown(held_out.sources, first_line=1)

    def _loss(self, held_out: HeldOut) -> float:
        """Return the mean negative log-likelihood of a target token or a label, without label smoothing."""
        config = self._trainer.config
        grid = self._trainer.grid.with_whole_examples
        examples = self._task.between(*held_out.languages).held_out_examples(held_out)
        total = torch.zeros((), dtype=torch.float64, device=grid.device)
        with self._trainer.inference() as inference:
            for micro in share_examples(examples, config.train.micro_batch_tokens, grid.data.rank, grid.data.size):
                total += inference.loss(replace(inference.batch(micro), loss=self._task.held_out_loss))
        return grid.world.sum_(total).item() / grid.tensor.size / len(examples.labels)

    def _score(self, held_out: HeldOut) -> Scored:
        """Return the model's answers to a set and their scores. If `train.valid_beam` is 0, it writes none."""
        config = self._trainer.config
        with self._trainer.inference() as inference:
            model = Ensemble([inference], self._task.tokenizer, is_quiet=True, context=self._task.context)
            if not config.train.valid_beam:
                return Scored([], self._task.preference_scores(model, held_out, config.decode))
            decode = config.decode.searching(config.train.valid_beam)
            return self._task.score(model, held_out, decode, self._score_config())

    def _score_config(self) -> ScoreConfig:
        """Return the settings to score a validation with.

        TER, tokenised BLEU and intervals are slow, so they wait for the test sets unless they choose the best.
        """
        config = self._trainer.config
        is_needed = config.train.best_by in ("ter", "tokenised_bleu")
        return config.score if is_needed else ScoreConfig(tokenize=config.score.tokenize, metrics=config.score.metrics)


def validation_metrics(validation: Validation) -> dict[str, float]:
    """Return a validation's loss, scores and perplexity by their `valid/` tags."""
    metrics = {"loss": validation.loss, **validation.scores, "perplexity": math.exp(min(validation.loss, 100))}
    return {f"valid/{name}": value for name, value in metrics.items()}
