"""The base of tasks that write a text for a text."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from manyheads.config.decode import DecodeConfig
from manyheads.config.loss_keys import PREFERRED
from manyheads.config.score import ScoreConfig
from manyheads.data.corpora.columns import SOURCE, TARGET, Role
from manyheads.data.corpora.inputs import Row
from manyheads.data.examples import REFERENCE, Examples, Sentences
from manyheads.data.links import with_token_links
from manyheads.data.loader.subword_dropout import SubwordDropout
from manyheads.data.manifest import HeldOut
from manyheads.data.prepare.report import Report
from manyheads.data.prepare.shuffle import Pair
from manyheads.data.task_data import Nouns
from manyheads.data.tokenizers.base import with_prefix
from manyheads.tasks.base import Prediction, Scored, Task

if TYPE_CHECKING:  # reading a config imports its task, and should not bring in torch
    from manyheads.decoding.ensemble import Ensemble

_SHORTEST_FOR_RATIO = 5  # tokens: "Hi." may well take four times as many in another language


class SequenceToSequence(Task):
    """A task in which an encoder reads a source text and a decoder writes a target text, or a decoder does both."""

    stacks = ("encoder", "decoder")
    optional_stacks = ("encoder",)
    has_like_lengths: ClassVar[bool] = True  # in a source and its target, so that `data.clean.max_ratio` applies
    roles: ClassVar[tuple[Role | str, ...]] = (SOURCE, TARGET)
    target_is_text = True
    nouns = Nouns(example="pair")
    accepts = {"data.subword_dropout", "data.prefix", "data.prompt", "data.chat", "tag", "synthetic"}
    metrics: ClassVar[tuple[str, ...]] = ("bleu", "chrf")

    def sentences(self, source: str, target: str) -> Iterable[str]:
        return source, target

    def encode(self, rows: Sequence[Row]) -> Examples:
        return Examples.from_pairs(rows, self.tokenizer, self.max_length)

    def for_training(self, pairs: list[Pair], prefix: str, report: Report) -> Examples:
        """Return the pairs' examples, less those that are empty, too long, or too unequal in length."""
        tokenizer = self.tokenizer
        examples = Examples.from_pairs([(with_prefix(prefix, pair.source), pair.target) for pair in pairs], tokenizer)
        faults = self._faults(examples, prefix)
        if self.data.has_alignments:
            examples = with_token_links(examples, pairs, prefix, tokenizer)
        examples = self.context.added_to(examples, [pair.earlier for pair in pairs], tokenizer)
        return report.without(faults, self.with_numbers(examples, pairs), pairs)

    def preferences_for_training(self, pairs: list[Pair], prefix: str, report: Report) -> Examples:
        """Return a group of the chosen and the rejected text for each pair. The rejected one need only fit."""
        rows = [(with_prefix(prefix, pair.source), text) for pair in pairs for text in (pair.target, pair.further[0])]
        examples = Examples.from_pairs(rows, self.tokenizer)
        faults = self._faults(examples.take(np.arange(0, len(rows), 2)), prefix)
        faults["too_long"] |= examples.target.lengths[1::2] > self.max_length
        if self.data.reference:
            numbers = Sentences.from_numbers([[float(cell)] for pair in pairs for cell in pair.further[1:]])
            examples = examples.with_arrays(**{REFERENCE: numbers})
        return report.without(faults, examples.grouped([2] * len(pairs)), pairs)

    def _faults(self, examples: Examples, prefix: str) -> dict[str, np.ndarray]:
        """Return which examples are empty, which too long, and which too unequal in length."""
        text_lengths = examples.lengths - Examples.from_pairs([(prefix, "")], self.tokenizer).lengths  # less frames
        usual = np.array([1, self.usual_ratio])  # of the source and the target
        most = self.data.clean.max_ratio if self.has_like_lengths else None
        allowed = (most or np.inf) * np.maximum(text_lengths, _SHORTEST_FOR_RATIO) / usual
        return {
            "empty": text_lengths.min(axis=1) <= 0,
            "too_long": examples.lengths.max(axis=1) > self.max_length,
            "ratio": (text_lengths / usual > allowed[:, ::-1]).any(axis=1),
        }

    def varied(self, examples: Examples, rng: np.random.Generator, dropout: SubwordDropout | None) -> Examples:
        return dropout.apply(examples, rng) if dropout else examples

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        return [Prediction(*best) for (best,) in model.translate(lines, decode, 1, first_line)]

    def log_probabilities(self, model: "Ensemble", rows: Sequence[Row], decode: DecodeConfig) -> np.ndarray:
        """Return the log-probability of each row's whole target, as training would find it."""
        examples = Examples.from_pairs(rows, self.tokenizer, self.max_length)
        return np.add.reduceat(
            model.label_log_probabilities(examples, decode), examples.target.starts, dtype=np.float64
        )

    def score(self, model: "Ensemble", held_out: HeldOut, decode: DecodeConfig, wanted: ScoreConfig) -> Scored:
        from manyheads.decoding.context import in_documents
        from manyheads.metrics.document_bleu import document_bleu

        bound = model.between(*held_out.languages).dividing(self.data.prefix, model.longest_part)
        in_context = in_documents(bound, held_out.sources, held_out.documents, decode)
        answers, scores = super().score(in_context, held_out, decode, wanted)
        if held_out.documents:
            references = self.all_references(held_out.rows)
            scores |= document_bleu(answers, references, held_out.documents, held_out.target_lang, wanted)
        return Scored(answers, scores | self.preference_scores(model, held_out, decode))

    def preference_scores(self, model: "Ensemble", held_out: HeldOut, decode: DecodeConfig) -> dict[str, Any]:
        """Return the share of the rows, in per cent, whose reference is likelier than their rejected text."""
        rows = [
            (row[0], text)
            for row, rejected in zip(held_out.rows, held_out.rejected, strict=False)
            for text in (row[1], rejected)
            if row[0] and row[1] and rejected not in ("", row[1])
        ]
        if not rows:
            return {}
        chosen, worse = self.between(*held_out.languages).log_probabilities(model, rows, decode).reshape(-1, 2).T
        return {
            PREFERRED: 100 * float((chosen > worse).mean()),
            f"{PREFERRED}_signature": f"percent|pairs:{len(chosen)}",
        }
