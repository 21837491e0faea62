"""The tasks of an encoder alone: a label for a text, a tag for each word, or a piece for each mask."""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np

from manyheads.config.schema import Config, DecodeConfig
from manyheads.data.examples import Examples, Labelled
from manyheads.data.manifest import HeldOut
from manyheads.data.tasks.language import MASK
from manyheads.evaluation.tasks.base import BLANK, Prediction, Solver, Verdict
from manyheads.metrics.labels import label_scores, tagging_scores

MASK_TEXT = "<mask>"
_NOT_A_SPACE = "\ue000"  # of private use, so in no piece


class Classifying(Solver):
    def answer(self, lines: Sequence[str], decode: DecodeConfig, first_line: int = 1) -> list[Prediction]:
        best, scores = self.ensemble.choose(self.task.encode([(line, "") for line in lines]), decode)
        return [
            Prediction(self.task.labels[label], score) if line.strip() else BLANK
            for line, label, score in zip(lines, best.tolist(), scores.tolist(), strict=True)
        ]

    def judge(self, held_out: HeldOut, config: Config) -> Verdict:
        labels = [label for label, _ in self.answer(held_out.sources, config.decode)]
        pairs = [(found, wanted) for found, (_, wanted) in zip(labels, held_out.rows, strict=True) if wanted]
        return Verdict(labels, label_scores(*zip(*pairs, strict=True)) | {"sentences": len(pairs)})


class Tagging(Solver):
    def answer(self, lines: Sequence[str], decode: DecodeConfig, first_line: int = 1) -> list[Prediction]:
        best, scores = self.ensemble.choose(self.task.encode([(line, "") for line in lines]), decode)
        coming = zip(best.tolist(), scores.tolist(), strict=True)
        sentences = (list(islice(coming, len(line.split()))) for line in lines)
        return [
            Prediction(" ".join(self.task.labels[tag] for tag, _ in words), sum(score for _, score in words))
            for words in sentences
        ]

    def judge(self, held_out: HeldOut, config: Config) -> Verdict:
        lines = [tags for tags, _ in self.answer(held_out.sources, config.decode)]
        found, wanted = ([tags.split() for tags in side] for side in (lines, held_out.references[0]))
        return Verdict(lines, tagging_scores(found, wanted))


class Filling(Solver):
    def answer(self, lines: Sequence[str], decode: DecodeConfig, first_line: int = 1) -> list[Prediction]:
        """Each `<mask>` becomes one piece."""
        texts, room = [self._encode(line) for line in lines], self.task.max_length - 1
        parts: list[Labelled] = [
            (part, [(0, place, place + 1) for place, id_ in enumerate(part) if id_ == MASK])
            for ids in texts
            for part in (ids[at : at + room] for at in range(0, len(ids), room))
            if MASK in part
        ]
        best, scores = (iter(values.tolist()) for values in self.ensemble.choose(Examples.from_labelled(parts), decode))
        return [
            Prediction(
                self.task.tokenizer.decode([next(best) if id_ == MASK else id_ for id_ in ids]),
                sum(islice(scores, ids.count(MASK))),
            )
            for ids in texts
        ]

    def _encode(self, line: str) -> list[int]:
        """The tokenizer would begin a word after each mask, even where there is no space."""
        first, *rest = line.split(MASK_TEXT)
        ids, opening, *others = self.task.tokenizer.encode(
            [first, _NOT_A_SPACE, *(_NOT_A_SPACE + text for text in rest)]
        )
        return ids + [id_ for part in others for id_ in (MASK, *part[len(opening) :])]

    def judge(self, held_out: HeldOut, config: Config) -> Verdict:
        examples = self.task.for_scoring(held_out.rows, config.data.mask_rate)
        best, _ = self.ensemble.choose(examples, config.decode)
        loss = -self.ensemble.label_log_probabilities(examples, config.decode).mean(dtype=np.float64)
        scores = {"accuracy": 100 * float((best == examples.labels).mean()), "perplexity": math.exp(min(loss, 100))}
        signature = f"mask_rate:{config.data.mask_rate:g}|masked:{len(best)}|vocabulary:{len(self.task.tokenizer)}"
        return Verdict([], scores | {"signature": signature, "sentences": len(held_out.rows)})
