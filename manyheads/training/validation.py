"""Validation loss and BLEU of the model in training. Each sentence counts once, on any layout."""

import math
from typing import NamedTuple

import torch

from manyheads.checkpoint.progress import Validation
from manyheads.data.examples import Examples
from manyheads.data.manifest import VALID_FILE, HeldOut
from manyheads.data.stream import share_examples
from manyheads.data.tokenizer import TOKENIZER_FILE, Tokenizer
from manyheads.evaluation.ensemble import Ensemble
from manyheads.evaluation.scores import score
from manyheads.model.batch import Batch
from manyheads.training.attention_maps import AttentionMap, attention_maps
from manyheads.training.learner import Learner


class Samples(NamedTuple):
    translations: list[tuple[str, str, str]]  # source, translation, reference
    attention: dict[str, AttentionMap]


class Validator:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        config = learner.config
        self._set = HeldOut.read(config.data_dir / VALID_FILE)
        self._pairs = [(source, target) for source, target, *_ in self._set.rows]
        self._tokenizer = Tokenizer(config.data_dir / TOKENIZER_FILE)
        self._translations: list[str] = []

    def validate(self, step: int) -> Validation:
        validation = Validation(step=step, loss=self._loss(self._pairs))
        self._translations = self._translate(self._pairs)
        if self._translations:
            scores = score(self._translations, self._set.references, self._set.target_lang)
            validation.bleu, validation.chrf = scores["bleu"], scores["chrf"]
        return validation

    def samples(self) -> Samples:
        """From the last validation."""
        pairs = self._pairs[: self._learner.config.train.samples]
        rows = [(source, text, target) for (source, target), text in zip(pairs, self._translations, strict=False)]
        with self._learner.inference() as inference:
            return Samples(rows, attention_maps(inference, self._tokenizer, *pairs[0]))

    def try_largest_batch(self) -> None:
        count = self._learner.config.decode.batch_size * self._learner.grid.data.size
        longest = sorted(self._pairs, key=lambda pair: -len(pair[0]))[:count]
        self._loss(longest)
        self._translate(longest)

    def _loss(self, pairs: list[tuple[str, str]]) -> float:
        """The negative log-likelihood of a target token, without label smoothing."""
        config, grid = self._learner.config, self._learner.grid
        room = config.model.max_positions - 1
        sources, targets = ([ids[:room] for ids in self._tokenizer.encode(side)] for side in zip(*pairs, strict=True))
        examples = Examples.from_ids(sources, targets)
        total = torch.zeros((), dtype=torch.float64, device=grid.device)
        with self._learner.inference() as inference:
            for micro in share_examples(examples, config.train.micro_batch_tokens, grid.data.rank, grid.data.size):
                total += inference.loss(Batch.of(micro, inference.spans))
        return grid.world.sum_(total).item() / grid.tensor.size / len(examples.target.tokens)

    def _translate(self, pairs: list[tuple[str, str]]) -> list[str]:
        config = self._learner.config
        if not config.train.valid_beam:
            return []
        decode = config.decode.searching(config.train.valid_beam)
        with self._learner.inference() as inference:
            translations = Ensemble([inference], self._tokenizer).translate([source for source, _ in pairs], decode)
        return [best.text for (best,) in translations]


def validation_metrics(validation: Validation) -> dict[str, float]:
    metrics = {
        **validation.model_dump(exclude={"step"}, exclude_none=True),
        "perplexity": math.exp(min(validation.loss, 100)),
    }
    return {f"valid/{name}": value for name, value in metrics.items()}
