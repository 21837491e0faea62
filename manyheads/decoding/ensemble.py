"""One model or several with one vocabulary, as its searches and the tasks use it: N results for N lines, in order."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, takewhile
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from manyheads.config.decode import DecodeConfig
from manyheads.config.limits import MOST_SAMPLES
from manyheads.data.examples import Examples, Sentences
from manyheads.data.loader.stream import share_examples
from manyheads.data.tokenizers.base import START_TOKENS, UNK, Frame, Tokenizer, with_prefix
from manyheads.decoding.beam import Hypothesis, Stepper, beam_search
from manyheads.decoding.constraints import Constrained, Opening
from manyheads.decoding.mbr import mean_chrf
from manyheads.decoding.parts import joined, parts_of
from manyheads.decoding.sampling import sample
from manyheads.errors import UserError
from manyheads.model.inference import Decoding, Inference
from manyheads.wording import plural, shortened, some_lines

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_TOKENS_A_SENTENCE = 64  # for `decode.batch_size`, where examples are taken by their tokens


class Translation(NamedTuple):
    text: str
    score: float  # log-probability over the length penalty; with `decode.mbr`, the mean chrF


class PairScore(NamedTuple):
    score: float  # as a translation's
    log_probability: float
    tokens: int  # of the target, with its end token


@dataclass(frozen=True)
class Ensemble:
    """A token's probability is the mean of the models'.

    Every rank passes the same text and gets all the results; the data ranks share the work.
    """

    models: Sequence[Inference]
    tokenizer: Tokenizer
    is_quiet: bool = False  # about lost text: a model that is still learning often runs into the length limit
    owners: tuple[Sequence[int], int] | None = None  # if the texts are parts of lines: each one's line, and their count
    prefix: str | None = None  # that the sources begin with
    longest_part: int | None = None  # in tokens. Without it, a source that is too long is cut and not divided

    def between(self, source_lang: str | None, target_lang: str | None) -> Self:
        return replace(self, tokenizer=self.tokenizer.between(source_lang, target_lang))

    def dividing(self, prefix: str | None, longest_part: int | None) -> Self:
        """Return one that translates a source which is too long in parts, each with the source's prefix and tags."""
        return replace(self, prefix=prefix, longest_part=longest_part)

    def translate(
        self, lines: Sequence[str], decode: DecodeConfig, n_best: int = 1, first_line: int = 1
    ) -> list[list[Translation]]:
        if n_best > MOST_SAMPLES:
            raise UserError(f"an n-best list of {n_best:,} is over the limit of {MOST_SAMPLES:,}")
        if n_best < 1 or (n_best > decode.beam and not decode.samples):
            raise UserError(f"the n-best list must hold from 1 to {decode.beam} translations (the beam), not {n_best}")
        if decode.mbr and n_best > decode.mbr:
            raise UserError(f"the n-best list can hold at most the {decode.mbr} samples of --mbr, not {n_best}")
        if not self.longest_part:
            return self._translate(lines, decode, n_best, first_line)
        encoded = zip(lines, self.tokenizer.encode(lines), strict=True)
        parts = [self._parts(line) if len(ids) > self._room("source") else [line] for line, ids in encoded]
        owners = [self._line_of(place) for place, own in enumerate(parts) for _ in own]
        model = replace(self, owners=(owners, self.owners[1] if self.owners else len(lines)))
        found = iter(model._translate(list(chain.from_iterable(parts)), decode, n_best, first_line))
        return [[*map(_as_one, zip(*islice(found, len(own)), strict=True))] for own in parts]

    def _parts(self, source: str) -> list[str]:
        """A part takes at most half of the positions, so that its translation has room too."""
        most = min(self.longest_part or self._most_positions, self._room("source") // 2)
        prefix = self.prefix if self.prefix and source.startswith(self.prefix) else ""
        words = source.removeprefix(prefix).split()
        tags = list(takewhile({*self.tokenizer.tags}.__contains__, words))
        opening = " ".join([prefix, *tags]).strip()
        parts = parts_of(" ".join(words[len(tags) :]), lambda part: len(self.tokenizer.encode([part])[0]) <= most)
        return [with_prefix(opening, part) for part in parts]

    def _translate(
        self, lines: Sequence[str], decode: DecodeConfig, n_best: int, first_line: int
    ) -> list[list[Translation]]:
        sources, wanted = self.encode(lines, first_line), decode.mbr or n_best

        def search(own: list[int]) -> list[list[Hypothesis]]:
            # A rank with no sentence decodes an empty one, since ZeRO 3 needs it to take part.
            numbers = [first_line + self._line_of(place) for place in own] or [0]
            return self._search([sources[line] for line in own] or [[]], numbers, decode, wanted)

        found = self.in_batches({line: len(ids) for line, ids in enumerate(sources) if ids}, decode, search)
        best = {line: hypotheses[0].ids for line, hypotheses in sorted(found.items()) if hypotheses}
        self._warn_of_outputs(best, sources, decode, first_line)
        results = []
        for line, ids in enumerate(sources):
            texts = [Translation(self.tokenizer.decode(ids), score) for ids, score in found.get(line, [])]
            if decode.mbr and texts:
                scores = mean_chrf([text for text, _ in texts]).tolist()
                ranked = sorted(zip(texts, scores, strict=True), key=lambda pair: -pair[1])
                texts = [Translation(text, score) for (text, _), score in ranked[:n_best]]
            results.append(texts + [Translation("", -math.inf if ids else 0.0)] * (n_best - len(texts)))
        return results

    def score(self, pairs: Sequence[Sequence[str]], decode: DecodeConfig, first_line: int = 1) -> list[PairScore]:
        given = len(self.tokenizer.frame("target").before)
        return [
            PairScore(sum(values) / decode.penalty(given + len(values)), sum(values), len(values))
            for values in self.log_probabilities(pairs, decode, first_line)
        ]

    def log_probabilities(
        self, pairs: Sequence[Sequence[str]], decode: DecodeConfig, first_line: int = 1
    ) -> list[list[float]]:
        """Of each token of each target, its end token included."""
        sources = self.encode([pair[0] for pair in pairs], first_line)
        targets = self.encode([pair[1] for pair in pairs], first_line, side="target")
        frames = self.tokenizer.frame("source"), self.tokenizer.frame("target")
        examples = Examples.from_ids(sources, targets, frames)
        values, starts = self.label_log_probabilities(examples, decode), examples.target.starts + len(frames[1].before)
        return [values[start:][: len(ids) + 1].tolist() for start, ids in zip(starts, targets, strict=True)]

    def label_log_probabilities(self, examples: Examples, decode: DecodeConfig) -> np.ndarray:
        return self._by_label(examples, decode, Inference.label_log_probabilities, lambda values: values)

    def logits(self, examples: Examples, decode: DecodeConfig) -> np.ndarray:
        """[labels, the choices for each]: their plain mean, since each model's have an offset of their own."""
        alone = (Ensemble([model], self.tokenizer) for model in self.models)
        return np.mean([each._by_label(examples, decode, Inference.logits, lambda x: x) for each in alone], axis=0)

    def choose(self, examples: Examples, decode: DecodeConfig) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest output in the place of each label, and its log-probability."""

        def likeliest(log_probs: Tensor) -> Tensor:
            return torch.stack([part.double() for part in log_probs.max(1)], 1)

        scores, best = self._by_label(examples, decode, Inference.log_probabilities, likeliest).reshape(-1, 2).T
        return best.astype(np.int64), scores

    def _by_label(self, examples: Examples, decode: DecodeConfig, read: Callable, reduce: Callable) -> np.ndarray:
        """`reduce` of the mean of what `read(model, batch)` gives, for each label in turn."""
        if not len(examples):
            return np.zeros(0)
        data, found = self.models[0].grid.data, {}
        for micro in share_examples(examples, decode.batch_size * _TOKENS_A_SENTENCE, data.rank, data.size):
            values = reduce(_mean([read(model, model.batch(micro)) for model in self.models]))
            if not micro.is_dummy:
                found[micro.target_offset] = values.cpu().numpy()
        for share in data.gather(found):
            found |= share
        return np.concatenate([found[offset] for offset in sorted(found)])

    @property
    def _most_positions(self) -> int:
        return min(model.model.config.max_positions for model in self.models)

    def _room(self, side: str) -> int:
        return self._most_positions - self.tokenizer.frame(side).size

    def encode(
        self, lines: Sequence[str], first_line: int, room: int | None = None, side: str = "source"
    ) -> list[list[int]]:
        """Each line's ids, cut to fit the model or else `room`, with a warning of any text that is lost."""
        encoded = (self.tokenizer.encode_targets if side == "target" else self.tokenizer.encode)(lines)
        self.warn_of_unknown(lines, first_line, side == "target")
        return self.cut(encoded, first_line, room or self._room(side))

    def cut(self, encoded: list[list[int]], first_line: int, room: int) -> list[list[int]]:
        long = {line: f"{len(ids)} tokens" for line, ids in enumerate(encoded) if len(ids) > room}
        self._warn(f"Only the first {room} tokens are used in", long, len(encoded), first_line)
        return [ids[:room] for ids in encoded]

    def warn_of_unknown(self, lines: Sequence[str], first_line: int, are_targets: bool = False) -> None:
        found = self.tokenizer.unknown_words(lines, are_targets)
        unknown = {line: repr(shortened(words[0])) for line, words in found.items()}
        self._warn("The model cannot read text that its tokenizer does not know, in", unknown, len(lines), first_line)

    def _warn_of_outputs(
        self, outputs: dict[int, list[int]], sources: list[list[int]], decode: DecodeConfig, first_line: int
    ) -> None:
        limits = self._limits(sources, decode)
        cut = {line: f"{len(ids)} tokens" for line, ids in outputs.items() if len(ids) + 1 >= limits[line]}
        lowest, advice = (
            min((limits[line] - 1 for line in cut), default=0),
            "That is model.max_positions: divide the input",
        )
        if lowest < self._room("target"):
            key = "max_tokens" if lowest == decode.max_tokens else "max_extra_tokens"
            advice = f"Raise --{key.replace('_', '-')} (decode.{key}), unless the model is repeating itself"
        self._warn("The output was cut at the length limit in", cut, len(sources), first_line, advice)
        unknown = {line: plural(ids.count(UNK), "token") for line, ids in outputs.items() if UNK in ids}
        self._warn("The output lacks text that the tokenizer cannot write, in", unknown, len(sources), first_line)

    def _warn(self, what: str, details: dict[int, str], total: int, first_line: int, advice: str = "") -> None:
        """Once for all the lines that it concerns, which are the keys of `details`."""
        if details and not self.is_quiet:
            details = {self._line_of(place): detail for place, detail in reversed(details.items())}
            total = self.owners[1] if self.owners else total
            log.warning("%s %s%s", what, some_lines(details, total, first_line), advice and f". {advice}")

    def _line_of(self, place: int) -> int:
        return self.owners[0][place] if self.owners else place

    def in_batches(
        self, lengths: dict[int, int], decode: DecodeConfig, work: Callable[[list[int]], list[Result]]
    ) -> dict[int, Result]:
        """`work` on batches of lines of like length, and its results by line."""
        data, longest_first = self.models[0].grid.data, sorted(lengths, key=lambda line: -lengths[line])
        found: dict[int, Result] = {}
        for start in range(0, len(longest_first), decode.batch_size * data.size):
            own = longest_first[start : start + decode.batch_size * data.size][data.rank :: data.size]
            found.update(zip(own, work(own), strict=False))
        for share in data.gather(found):
            found |= share
        return found

    def _search(
        self, sources: list[list[int]], lines: list[int], decode: DecodeConfig, n_best: int
    ) -> list[list[Hypothesis]]:
        given = Sentences.from_ids(sources, self.tokenizer.frame("source"))
        frame, limits = self.tokenizer.frame("target"), self._limits(sources, decode)
        if decode.min_tokens > self._room("target"):
            raise UserError(f"decode.min_tokens={decode.min_tokens} is more than model.max_positions has room for")
        steer = partial(Constrained, decode=decode, before=frame.before)
        return self.search(given, limits, lines, decode, n_best, steer, frame)

    def _limits(self, sources: list[list[int]], decode: DecodeConfig) -> list[int]:
        """On each output's tokens, its end token included."""
        most = min(self._room("target"), decode.max_tokens or self._most_positions)
        return [min(max(len(ids), decode.min_tokens) + decode.max_extra_tokens, most) + 1 for ids in sources]

    def search(
        self,
        given: Sentences,
        limits: list[int],
        lines: list[int],
        decode: DecodeConfig,
        n_best: int,
        steer: Callable[[Stepper], Stepper] = lambda writer: writer,
        frame: Frame | None = None,
    ) -> list[list[Hypothesis]]:
        """On this data rank alone, by beam search or by sampling. `steer` may change what the search sees.

        A hypothesis lacks the tokens of `frame`, but the length penalty counts those before it, as transformers does.
        """
        decodings, (before, end) = [Decoding(model, given) for model in self.models], frame or Frame()
        config, backend = self.models[0].model.config, self.models[0].grid.backend
        writer: Stepper = Writer(decodings, self.tokenizer.never_written)
        if not (is_continuation := not config.encoder_layers):
            writer = Opening(writer, [START_TOKENS.get(config.start_token, end[-1]), *before])
        if decode.samples:
            hypotheses = sample(
                steer(writer), limits, lines, n_best, decode, backend.device, is_continuation, len(before)
            )
        else:
            settings = (decode.beam, lambda length: decode.penalty(len(before) + length), n_best, backend)
            hypotheses = beam_search(steer(writer), limits, *settings, is_continuation, decode.early_stopping)
        for decoding in decodings:
            decoding.finish()
        return hypotheses


class Writer(NamedTuple):
    """The models' next tokens, as the searches see them."""

    decodings: list[Decoding]
    never_written: list[int]

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        log_probs = _mean([decoding.step(tokens, parents) for decoding in self.decodings])
        log_probs[:, self.never_written] = -torch.inf
        return log_probs

    def keep(self, sentences: Tensor) -> None:
        for decoding in self.decodings:
            decoding.keep(sentences)


def _as_one(parts: Sequence[Translation]) -> Translation:
    if len(parts) == 1:
        return parts[0]
    return Translation(joined([part.text for part in parts]), sum(part.score for part in parts) / len(parts))


def _mean(log_probs: list[Tensor]) -> Tensor:
    return torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs)) if log_probs[1:] else log_probs[0]
