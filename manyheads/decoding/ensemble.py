"""One model or several with one vocabulary, as its searches and the tasks use it: N results for N lines, in order."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice, takewhile
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from manyheads.config.decode import DecodeConfig
from manyheads.config.limits import MOST_SAMPLES
from manyheads.data.context import NO_CONTEXT, Context, Earlier
from manyheads.data.examples import Examples, Sentences
from manyheads.data.loader.stream import share_examples
from manyheads.data.tokenizers.base import UNK, Tokenizer, with_prefix
from manyheads.decoding.attention import Attended, attended
from manyheads.decoding.beam import Hypothesis
from manyheads.decoding.constraints import Constrained
from manyheads.decoding.mbr import mean_chrf
from manyheads.decoding.parts import joined, parts_of
from manyheads.decoding.search import log_mean, search
from manyheads.errors import UserError
from manyheads.model.inference import Inference
from manyheads.wording import plural, shortened, some_lines

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_TOKENS_A_SENTENCE = 64  # for `decode.batch_size`, where examples are taken by their tokens


class Translation(NamedTuple):
    """One translation of a line, with its score."""

    text: str
    score: float  # log-probability over the length penalty; with `decode.mbr`, the mean chrF


class PairScore(NamedTuple):
    """How likely the model finds a given target for its source."""

    score: float  # as a translation's
    log_probability: float
    tokens: int  # of the target, with its end token


@dataclass(frozen=True)
class Ensemble:
    """One or more models with one vocabulary, which translate and score lines of text together.

    A token's probability is the mean of the models'.

    Every rank passes the same text and gets all the results; the data ranks share the work.
    """

    models: Sequence[Inference]
    tokenizer: Tokenizer
    is_quiet: bool = False  # about lost text: a model that is still learning often runs into the length limit
    owners: tuple[Sequence[int], int] | None = None  # if the texts are parts of lines: each one's line, and their count
    prefix: str | None = None  # that the sources begin with
    longest_part: int | None = None  # in tokens. Without it, a source that is too long is cut and not divided
    context: Context = NO_CONTEXT  # as the models were trained
    earlier: Sequence[Earlier] | None = None  # for each line that it is about to translate: see `context.py`

    def between(self, source_lang: str | None, target_lang: str | None) -> Self:
        """Return a copy whose tokenizer is set to translate between these languages."""
        return replace(self, tokenizer=self.tokenizer.between(source_lang, target_lang))

    def dividing(self, prefix: str | None, longest_part: int | None) -> Self:
        """Return a copy that translates a source which is too long in parts, each with its prefix and tags."""
        return replace(self, prefix=prefix, longest_part=longest_part)

    def translate(
        self, lines: Sequence[str], decode: DecodeConfig, n_best: int = 1, first_line: int = 1
    ) -> list[list[Translation]]:
        """Return the `n_best` translations of each line, best first.

        `first_line` is the first line's number, which warnings show and on which samples depend.
        """
        _check_n_best(n_best, decode)
        if not self.longest_part:
            return self._translate(lines, decode, n_best, first_line)
        encoded = zip(lines, self.tokenizer.encode(lines), strict=True)
        parts = [self._parts(line) if len(ids) > self.room("source") else [line] for line, ids in encoded]
        owners = [self._line_of(place) for place, line_parts in enumerate(parts) for _ in line_parts]
        earlier = self.earlier and [self.earlier[place] for place, line_parts in enumerate(parts) for _ in line_parts]
        model = replace(self, owners=(owners, self.owners[1] if self.owners else len(lines)), earlier=earlier)
        translated = iter(model._translate(list(chain.from_iterable(parts)), decode, n_best, first_line))
        results = []
        for line_parts in parts:
            n_best_lists = islice(translated, len(line_parts))
            results.append([_as_one(of_one_rank) for of_one_rank in zip(*n_best_lists, strict=True)])
        return results

    def _parts(self, source: str) -> list[str]:
        """Divide a source into parts that fit the model, each with the source's prefix and tags."""
        opening, text = self.divided_at_prefix(source)
        return [with_prefix(opening, part) for part in self.short_parts(text)]

    def divided_at_prefix(self, source: str) -> tuple[str, str]:
        """Return a source's prefix and tags, and the text after them."""
        prefix = self.prefix if self.prefix and source.startswith(self.prefix) else ""
        words = source.removeprefix(prefix).split()
        tags = list(takewhile(lambda word: word in self._tags, words))
        return " ".join([prefix, *tags]).strip(), " ".join(words[len(tags) :])

    @cached_property
    def _tags(self) -> set[str]:
        return set(self.tokenizer.tags)

    def short_parts(self, text: str) -> list[str]:
        """Divide a text into parts that take at most half of the positions, so that their translations have room."""
        most = min(self.longest_part or self._most_positions, self.room("source") // 2)
        return parts_of(text, lambda part: len(self.tokenizer.encode([part])[0]) <= most)

    def _translate(
        self, lines: Sequence[str], decode: DecodeConfig, n_best: int, first_line: int
    ) -> list[list[Translation]]:
        """Return the `n_best` translations of each line, which is cut if it is too long. Blanks fill a short list."""
        sources = self.encode(lines, first_line)
        limits = self.limits(sources, decode)
        given = (
            self.context.added(sources, self.earlier, self.tokenizer, self.room("source")) if self.earlier else sources
        )
        wanted = decode.mbr or n_best

        def search_places(places: list[int]) -> list[list[Hypothesis]]:
            if not places:  # it decodes a dummy, since ZeRO 3 needs every rank to take part
                return self.hypotheses([[UNK, UNK]], [0], decode, wanted)
            numbers = [first_line + self._line_of(place) for place in places]
            return self.hypotheses([given[n] for n in places], numbers, decode, wanted, [limits[n] for n in places])

        by_line = self.in_batches({line: len(ids) for line, ids in enumerate(sources) if ids}, decode, search_places)
        best = {line: hypotheses[0].ids for line, hypotheses in sorted(by_line.items()) if hypotheses}
        self._warn_of_outputs(best, sources, decode, first_line)
        results = []
        for line, ids in enumerate(sources):
            texts = [Translation(self.tokenizer.decode(ids), score) for ids, score in by_line.get(line, [])]
            if decode.mbr and texts:
                texts = _ranked_by_chrf(texts)[:n_best]

            blank = Translation("", -math.inf if ids else 0.0)
            results.append(texts + [blank] * (n_best - len(texts)))
        return results

    def score(self, pairs: Sequence[Sequence[str]], decode: DecodeConfig, first_line: int = 1) -> list[PairScore]:
        """Return how likely each pair's target is, given its source."""
        opening_tokens = len(self.tokenizer.frame("target").before)
        return [
            PairScore(sum(values) / decode.penalty(opening_tokens + len(values)), sum(values), len(values))
            for values in self.log_probabilities(pairs, decode, first_line)
        ]

    def log_probabilities(
        self, pairs: Sequence[Sequence[str]], decode: DecodeConfig, first_line: int = 1
    ) -> list[list[float]]:
        """Return the log-probability of each token of each pair's target, its end token included."""
        sources = self.encode([pair[0] for pair in pairs], first_line)
        targets = self.encode([pair[1] for pair in pairs], first_line, side="target")
        frames = self.tokenizer.frame("source"), self.tokenizer.frame("target")
        examples = Examples.from_ids(sources, targets, frames)
        values = self.label_log_probabilities(examples, decode)
        starts = examples.target.starts + len(frames[1].before)
        return [values[start:][: len(ids) + 1].tolist() for start, ids in zip(starts, targets, strict=True)]

    def attention(self, sources: list[list[int]], targets: list[list[int]], decode: DecodeConfig) -> list[Attended]:
        """Return, for each pair of ids that fit the model, where each target token came from and how likely it is."""
        frames = self.tokenizer.frame("source"), self.tokenizer.frame("target")

        def attend(places: list[int]) -> list[Attended]:
            examples = Examples.from_ids([sources[n] for n in places], [targets[n] for n in places], frames)
            return attended(self.models, examples, frames) if places else []

        lengths = {place: len(ids) for place, ids in enumerate(sources)}
        by_place = self.in_batches(lengths, decode, attend)
        return [by_place[place] for place in lengths]

    def label_log_probabilities(self, examples: Examples, decode: DecodeConfig) -> np.ndarray:
        """Return the log-probability of each of the examples' labels, end to end: [labels]."""
        return self._by_label(examples, decode, Inference.label_log_probabilities, lambda values: values)

    def logits(self, examples: Examples, decode: DecodeConfig) -> np.ndarray:
        """Return the logit of every possible output in the place of each label: [labels, outputs].

        It is the plain mean over the models, since each one's logits have an offset of their own.
        """
        alone = (Ensemble([model], self.tokenizer) for model in self.models)
        return np.mean([one._by_label(examples, decode, Inference.logits, lambda x: x) for one in alone], axis=0)

    def choose(self, examples: Examples, decode: DecodeConfig) -> tuple[np.ndarray, np.ndarray]:
        """Return the likeliest output in the place of each label, and its log-probability: [labels] each."""

        def likeliest(log_probs: Tensor) -> Tensor:
            return torch.stack([part.double() for part in log_probs.max(1)], 1)

        scores, best = self._by_label(examples, decode, Inference.log_probabilities, likeliest).reshape(-1, 2).T
        return best.astype(np.int64), scores

    def _by_label(self, examples: Examples, decode: DecodeConfig, read: Callable, reduce: Callable) -> np.ndarray:
        """Run the examples in batches over the data ranks, and return one result for each label, in their order.

        A batch's results are `reduce` of the models' mean of the log-probabilities that `read(model, batch)` gives.
        """
        if not len(examples):
            return np.zeros(0)
        data = self.models[0].grid.data
        by_offset = {}
        for micro in share_examples(examples, decode.batch_size * _TOKENS_A_SENTENCE, data.rank, data.size):
            values = reduce(log_mean([read(model, model.batch(micro)) for model in self.models]))
            if not micro.is_dummy:
                by_offset[micro.target_offset] = values.cpu().numpy()
        for share in data.gather(by_offset):
            by_offset |= share
        return np.concatenate([by_offset[offset] for offset in sorted(by_offset)])

    @property
    def _most_positions(self) -> int:
        """The longest sequence that all the models take."""
        return min(model.model.config.positions_a_side for model in self.models)

    def room(self, side: str) -> int:
        """Return how many tokens a `source` or a `target` may have, beside the special ones that frame it."""
        room = self._most_positions - self.tokenizer.frame(side).size
        if room < 1:
            raise UserError(f"the prompt leaves a {side} no room among its {self._most_positions} positions")
        return room

    def encode(
        self, lines: Sequence[str], first_line: int, room: int | None = None, side: str = "source"
    ) -> list[list[int]]:
        """Return each line's ids, cut to `room` or by default to fit the model, and warn of any text that is lost."""
        encoded = self.tokenizer.encode_targets(lines) if side == "target" else self.tokenizer.encode(lines)
        self.warn_of_unknown(lines, first_line, side == "target")
        return self.cut(encoded, first_line, room or self.room(side))

    def cut(self, encoded: list[list[int]], first_line: int, room: int) -> list[list[int]]:
        """Return the first `room` ids of each line, and warn of the lines that had more."""
        long = {line: f"{len(ids)} tokens" for line, ids in enumerate(encoded) if len(ids) > room}
        self._warn(f"Only the first {room} tokens are used in", long, len(encoded), first_line)
        return [ids[:room] for ids in encoded]

    def warn_of_unknown(self, lines: Sequence[str], first_line: int, are_targets: bool = False) -> None:
        """Warn of the lines that have text which the tokenizer does not know."""
        words_by_line = self.tokenizer.unknown_words(lines, are_targets)
        unknown = {line: repr(shortened(words[0])) for line, words in words_by_line.items()}
        self._warn("The model cannot read text that its tokenizer does not know, in", unknown, len(lines), first_line)

    def _warn_of_outputs(
        self, outputs: dict[int, list[int]], sources: list[list[int]], decode: DecodeConfig, first_line: int
    ) -> None:
        """Warn of the outputs that were cut at the length limit, and of those that have unknown tokens."""
        limits = self.limits(sources, decode)
        cut = {line: f"{len(ids)} tokens" for line, ids in outputs.items() if len(ids) + 1 >= limits[line]}
        lowest = min((limits[line] - 1 for line in cut), default=0)
        advice = "That is model.max_positions: divide the input"
        if lowest < self.room("target"):
            key = "max_tokens" if lowest == decode.max_tokens else "max_extra_tokens"
            advice = f"Raise --{key.replace('_', '-')} (decode.{key}), unless the model is repeating itself"
        self._warn("The output was cut at the length limit in", cut, len(sources), first_line, advice)
        unknown = {line: plural(ids.count(UNK), "token") for line, ids in outputs.items() if UNK in ids}
        self._warn("The output lacks text that the tokenizer cannot write, in", unknown, len(sources), first_line)

    def _warn(self, what: str, details: dict[int, str], total: int, first_line: int, advice: str = "") -> None:
        """Log one warning for all the lines that it concerns, which are the keys of `details`."""
        if details and not self.is_quiet:
            details = {self._line_of(place): detail for place, detail in reversed(details.items())}
            total = self.owners[1] if self.owners else total
            ending = f". {advice}" if advice else ""
            log.warning("%s %s%s", what, some_lines(details, total, first_line), ending)

    def _line_of(self, place: int) -> int:
        """Return the index of the line that the text at this index is, or is a part of."""
        return self.owners[0][place] if self.owners else place

    def in_batches(
        self, lengths: dict[int, int], decode: DecodeConfig, work: Callable[[list[int]], list[Result]]
    ) -> dict[int, Result]:
        """Call `work` on batches of lines of like length, over the data ranks, and return all the results by line.

        `lengths` has each line's length by its index, and `work` is given a list of those indices, which may be empty.
        """
        data = self.models[0].grid.data
        longest_first = sorted(lengths, key=lambda line: -lengths[line])
        results: dict[int, Result] = {}
        for start in range(0, len(longest_first), decode.batch_size * data.size):
            own_lines = longest_first[start : start + decode.batch_size * data.size][data.rank :: data.size]
            results.update(zip(own_lines, work(own_lines), strict=False))
        for share in data.gather(results):
            results |= share
        return results

    def hypotheses(
        self, sources: list[list[int]], lines: list[int], decode: DecodeConfig, n_best: int, limits: Sequence[int] = ()
    ) -> list[list[Hypothesis]]:
        """Return the `n_best` hypotheses for each source of one batch, under the constraints of `decode`.

        The `limits` on their lengths follow from the sources, unless they are given.
        """
        framed = Sentences.from_ids(sources, self.tokenizer.frame("source"))
        frame = self.tokenizer.frame("target")
        limits = list(limits) or self.limits(sources, decode)
        if decode.min_tokens > self.room("target"):
            raise UserError(f"decode.min_tokens={decode.min_tokens} is more than model.max_positions has room for")
        steer = partial(Constrained, decode=decode, before=frame.before)
        return search(self.models, self.tokenizer, framed, limits, lines, decode, n_best, steer, frame)

    def limits(self, sources: list[list[int]], decode: DecodeConfig) -> list[int]:
        """Return the most tokens that each source's output may have, its end token included."""
        most = min(self.room("target"), decode.max_tokens or self._most_positions)
        return [min(max(len(ids), decode.min_tokens) + decode.max_extra_tokens, most) + 1 for ids in sources]


def _check_n_best(n_best: int, decode: DecodeConfig) -> None:
    """Refuse a length of n-best list that this search cannot fill."""
    if n_best > MOST_SAMPLES:
        raise UserError(f"an n-best list of {n_best:,} is over the limit of {MOST_SAMPLES:,}")
    if n_best < 1 or (n_best > decode.beam and not decode.samples):
        raise UserError(f"the n-best list must hold from 1 to {decode.beam} translations (the beam), not {n_best}")
    if decode.mbr and n_best > decode.mbr:
        raise UserError(f"the n-best list can hold at most the {decode.mbr} samples of --mbr, not {n_best}")


def _ranked_by_chrf(samples: list[Translation]) -> list[Translation]:
    """Return the samples, each scored by its mean chrF against them all, best first."""
    texts = [text for text, _ in samples]
    rescored = [Translation(text, score) for text, score in zip(texts, mean_chrf(texts).tolist(), strict=True)]
    return sorted(rescored, key=lambda translation: -translation.score)


def _as_one(parts: Sequence[Translation]) -> Translation:
    """Join the translations of a line's parts into one, whose score is the mean of theirs."""
    if len(parts) == 1:
        return parts[0]
    return Translation(joined([part.text for part in parts]), sum(part.score for part in parts) / len(parts))
