"""Masked language modelling: an encoder fills in hidden pieces."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from manyheads.config.decode import DecodeConfig
from manyheads.config.score import ScoreConfig
from manyheads.data.corpora.columns import TEXT
from manyheads.data.corpora.inputs import Row
from manyheads.data.examples import Examples, Labelled, Sentences, positions
from manyheads.data.loader.subword_dropout import SubwordDropout
from manyheads.data.manifest import HeldOut
from manyheads.tasks.base import Prediction, Scored, Task

if TYPE_CHECKING:  # reading a config imports its task, and should not bring in torch
    from manyheads.decoding.ensemble import Ensemble

MASK_TEXT = "<mask>"
_NOT_A_SPACE = "\ue000"  # of private use, so in no piece


class MaskedLanguageModeling(Task):
    """Examples are stored whole, and masked anew in each epoch."""

    roles = (TEXT,)
    reads_one_file = always_varies = True
    scores, lower_is_better = ("accuracy", "perplexity"), ("perplexity",)
    defaults = {"train": {"best_by": "loss", "label_smoothing": 0}}

    def encode(self, rows: Sequence[Row]) -> Examples:
        texts, room = self.tokenizer.encode([row[0] for row in rows]), self.room
        parts = (ids[at : at + room] for ids in texts for at in range(0, len(ids), room))
        return Examples.from_labelled(((part, []) for part in parts), self.frame)

    def varied(self, examples: Examples, rng: np.random.Generator, dropout: SubwordDropout | None) -> Examples:
        """As BERT: of the chosen tokens 80% are masked, 10% replaced and 10% left. Each example has one at least."""
        source = super().varied(examples, rng, dropout).source
        places, owners = positions(source.lengths), np.repeat(np.arange(len(examples)), source.lengths)
        is_text = (places >= len(self.frame.before)) & (places < source.lengths[owners] - len(self.frame.end))
        draws = np.where(is_text, rng.random(len(places)), 2)
        chosen = np.flatnonzero(
            draws <= np.maximum(np.minimum.reduceat(draws, source.starts), self.data.mask_rate)[owners]
        )
        tokens, fates = source.tokens.astype(np.int32), rng.random(len(chosen))
        spans = np.stack([tokens[chosen], places[chosen], places[chosen] + 1], axis=1)
        others = np.where(fates < 0.9, rng.choice(self._ordinary, len(chosen)), tokens[chosen])
        tokens[chosen] = np.where(fates < 0.8, self.tokenizer.mask, others)
        counts = np.bincount(owners[chosen], minlength=len(examples))
        return Examples(Sentences(tokens, source.lengths), Sentences(spans, counts))

    @cached_property
    def _ordinary(self) -> np.ndarray:
        return np.array(self.tokenizer.ordinary_ids)

    def targets_an_epoch(self, source_tokens: int, target_tokens: int) -> int:
        return math.ceil(self.data.mask_rate * source_tokens)

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        """Each `<mask>` becomes one piece."""
        model.warn_of_unknown([line.replace(MASK_TEXT, " ") for line in lines], first_line)
        texts, room = [self._with_masks(line) for line in lines], self.room
        mask, first = self.tokenizer.mask, len(self.frame.before)
        parts: list[Labelled] = [
            (part, [(0, place, place + 1) for place, id_ in enumerate(part, first) if id_ == mask])
            for ids in texts
            for part in (ids[at : at + room] for at in range(0, len(ids), room))
            if mask in part
        ]
        examples = Examples.from_labelled(parts, self.frame)
        best, scores = (iter(values.tolist()) for values in model.choose(examples, decode))
        return [
            Prediction(
                self.tokenizer.decode([next(best) if id_ == mask else id_ for id_ in ids]),
                sum(islice(scores, ids.count(mask))),
            )
            for ids in texts
        ]

    def _with_masks(self, line: str) -> list[int]:
        """The tokenizer would begin a word after each mask, even where there is no space."""
        first, *rest = (part.rstrip() for part in line.split(MASK_TEXT))
        ids, opening, *others = self.tokenizer.encode([first, _NOT_A_SPACE, *(_NOT_A_SPACE + text for text in rest)])
        return ids + [id_ for part in others for id_ in (self.tokenizer.mask, *part[len(opening) :])]

    def score(self, model: "Ensemble", held_out: HeldOut, decode: DecodeConfig, wanted: ScoreConfig) -> Scored:
        examples = self.for_scoring(held_out.rows)
        best, _ = model.choose(examples, decode)
        loss = -model.label_log_probabilities(examples, decode).mean(dtype=np.float64)
        scores = {"accuracy": 100 * float((best == examples.labels).mean()), "perplexity": math.exp(min(loss, 100))}
        signature = f"mask_rate:{self.data.mask_rate:g}|masked:{len(best)}|vocabulary:{len(self.tokenizer)}"
        return Scored([], scores | {"signature": signature, "sentences": len(held_out.rows)})
