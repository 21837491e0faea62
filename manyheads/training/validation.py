"""The validation loss and scores of the model in training. Each example counts once, on any layout."""

import math
from typing import NamedTuple

import torch

from manyheads.checkpoint.progress import Validation
from manyheads.config.schema import ScoreConfig
from manyheads.config.tasks import TASKS
from manyheads.data.loader.stream import share_examples
from manyheads.data.manifest import VALID_FILE, HeldOut
from manyheads.data.tasks import open_task
from manyheads.data.tokenizers.sentence_piece import TOKENIZER_FILE
from manyheads.decoding.ensemble import Ensemble
from manyheads.evaluation.evaluate import describe_samples
from manyheads.evaluation.tasks import SOLVERS
from manyheads.evaluation.tasks.base import Verdict
from manyheads.model.batch import Batch
from manyheads.training.attention_maps import AttentionMap, attention_maps
from manyheads.training.trainer import Trainer


class Samples(NamedTuple):
    answers: str
    attention: dict[str, AttentionMap]


class Validator:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        config = trainer.config
        self._set = HeldOut.read(config.data_dir / VALID_FILE)
        limit = TASKS[config.task].input_limit(config.data.max_length, config.model.max_positions)
        self._task = open_task(config.task, config.data_dir / TOKENIZER_FILE, trainer.manifest.labels, limit)
        self._verdict = Verdict([], {})

    def validate(self, step: int) -> Validation:
        loss, self._verdict = self._loss(self._set), self._judge(self._set)
        found, names = self._verdict.scores, TASKS[self._trainer.config.task].scores
        return Validation(step=step, loss=loss, scores={name: found[name] for name in names if name in found})

    def samples(self) -> Samples:
        """From the last validation."""
        config = self._trainer.config
        answers = describe_samples(config.task, self._set.rows, self._verdict.answers[: config.train.samples])
        if config.task != "translation":
            return Samples(answers, {})
        with self._trainer.inference() as inference:
            return Samples(answers, attention_maps(inference, self._task.tokenizer, *self._set.rows[0][:2]))

    def try_largest_batch(self) -> None:
        count = self._trainer.config.decode.batch_size * self._trainer.grid.data.size
        rows = sorted(self._set.rows, key=lambda row: (not all(row[:2]), -len(row[0])))[:count]
        longest = self._set.model_copy(update={"rows": rows})
        self._loss(longest)
        self._judge(longest)

    def _loss(self, held_out: HeldOut) -> float:
        """The negative log-likelihood of a target token or a label, without label smoothing."""
        config, grid = self._trainer.config, self._trainer.grid
        examples = self._task.for_scoring(held_out.rows, config.data.mask_rate)
        total = torch.zeros((), dtype=torch.float64, device=grid.device)
        with self._trainer.inference() as inference:
            for micro in share_examples(examples, config.train.micro_batch_tokens, grid.data.rank, grid.data.size):
                total += inference.loss(Batch.of(micro, inference.attention))
        return grid.world.sum_(total).item() / grid.tensor.size / len(examples.labels)

    def _judge(self, held_out: HeldOut) -> Verdict:
        config = self._trainer.config
        if not config.train.valid_beam:
            return Verdict([], {})
        plain = {"decode": config.decode.searching(config.train.valid_beam), "score": ScoreConfig()}
        with self._trainer.inference() as inference:
            solver = SOLVERS[config.task](Ensemble([inference], self._task.tokenizer), self._task)
            return solver.judge(held_out, config.model_copy(update=plain))


def validation_metrics(validation: Validation) -> dict[str, float]:
    metrics = {"loss": validation.loss, **validation.scores, "perplexity": math.exp(min(validation.loss, 100))}
    return {f"valid/{name}": value for name, value in metrics.items()}
