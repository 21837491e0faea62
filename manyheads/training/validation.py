"""Validation loss and BLEU of the model in training. Each sentence counts once, on any layout."""

import math

import torch

from manyheads.checkpoint.progress import Validation
from manyheads.data.examples import Examples
from manyheads.data.manifest import VALID_FILE, ValidationSet
from manyheads.data.stream import share_examples
from manyheads.data.tokenizer import TOKENIZER_FILE, Tokenizer
from manyheads.evaluation.scores import bleu_metric
from manyheads.evaluation.translator import translate_lines
from manyheads.training.learner import Learner


class Validator:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        config = learner.config
        self._pairs = ValidationSet.read(config.data_dir / VALID_FILE).pairs
        self._tokenizer = Tokenizer(config.data_dir / TOKENIZER_FILE)
        self._bleu = bleu_metric(config.data.target_lang or "")

    def validate(self, step: int) -> Validation:
        return Validation(step=step, loss=self._loss(self._pairs), bleu=self._score(self._pairs))

    def try_largest_batch(self) -> None:
        count = self._learner.config.decode.batch_size * self._learner.grid.data.size
        longest = sorted(self._pairs, key=lambda pair: -len(pair[0]))[:count]
        self._loss(longest)
        self._score(longest)

    def _loss(self, pairs: list[tuple[str, str]]) -> float:
        """The negative log-likelihood of a target token, without label smoothing."""
        config, grid = self._learner.config, self._learner.grid
        room = config.model.max_positions - 1
        sources, targets = ([ids[:room] for ids in self._tokenizer.encode(side)] for side in zip(*pairs, strict=True))
        examples = Examples.from_ids(sources, targets)
        total = torch.zeros((), dtype=torch.float64, device=grid.device)
        with self._learner.inference() as inference:
            for micro_batch in share_examples(
                examples, config.train.micro_batch_tokens, grid.data.rank, grid.data.size
            ):
                total += inference.loss(micro_batch)
        return grid.world.sum_(total).item() / grid.tensor.size / len(examples.target.tokens)

    def _score(self, pairs: list[tuple[str, str]]) -> float | None:
        config = self._learner.config
        if not config.train.valid_beam:
            return None
        sources, references = map(list, zip(*pairs, strict=True))
        decode = config.decode.model_copy(update={"beam": config.train.valid_beam})
        with self._learner.inference() as inference:
            translations = translate_lines(inference, self._tokenizer, sources, decode)
        return self._bleu.corpus_score([best.text for (best,) in translations], [references]).score


def validation_metrics(validation: Validation) -> dict[str, float]:
    metrics = {"valid/loss": validation.loss, "valid/perplexity": math.exp(min(validation.loss, 100))}
    return metrics if validation.bleu is None else {**metrics, "valid/bleu": validation.bleu}
