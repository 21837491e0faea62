"""The rules that turn a corpus's size and a run's time into its settings.

They were fitted on CPU runs of up to half an hour, as docs/guides/fitted-defaults.md tells. Beyond those, the rules for
the batch and the rate are drawn so that they meet the settings of `750m` and `3b`.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, Field

from manyheads.config.choice import TaskChoice
from manyheads.config.limits import MOST_MINUTES
from manyheads.config.loading import merged
from manyheads.config.section import Count, CountOrZero, Width
from manyheads.fitting.corpus_size import CorpusSize
from manyheads.fitting.machine import Machine

Value = TypeVar("Value")

_WIDTHS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
_LARGE_WIDTH = 512
_MOST_LAYERS = 24  # in a stack
_MOST_PASSES = 200  # assumed: beyond these a model gains nothing, and may overfit
_FEWEST_STEPS = 100
_RESERVED_PIECES = 260  # the bytes and the special tokens
_SAMPLE_PAIRS_A_PIECE = 8
_PIECES_FROM_TOKENS = {100e6: 32_000, 30e6: 16_000, 3e6: 8000, 100e3: 4000, 0: 1000}
_DROPOUT_FROM_PASSES: dict[float, float] = {100: 0.3, 40: 0.2, 6: 0.1, 0: 0.0}
# A large model takes what keeps `750m` stable. Both tables have the same keys, which a run that has begun keeps.
_FOR_LARGE_MODELS = {
    "model": {"norm_type": "rms", "qk_norm": "self", "init": "depth_scaled"},
    "optimizer": {"betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.1},
    "train": {"z_loss": 1e-4},
}
_FOR_SMALL_MODELS = {
    "model": {"norm_type": "layer", "qk_norm": False, "init": "xavier"},
    "optimizer": {"betas": [0.9, 0.98], "eps": 1e-9, "weight_decay": 0.15},
    "train": {"z_loss": 0.0},
}


class _GivenData(BaseModel):
    vocab_size: Count | None = None


class _GivenModel(BaseModel):
    d_model: Width | None = None
    d_ff: Count | None = None
    encoder_layers: CountOrZero | None = None
    decoder_layers: CountOrZero | None = None


class _GivenTrain(BaseModel):
    minutes: Annotated[float, Field(gt=0, le=MOST_MINUTES)] | None = None  # a run that has begun may do without
    batch_tokens: Count | None = None


class Given(BaseModel):
    """The keys of a config that the rules start from. Where the user has set one, the other settings follow it."""

    task: TaskChoice = TaskChoice()
    data: _GivenData = _GivenData()
    model: _GivenModel = _GivenModel()
    train: _GivenTrain = _GivenTrain()

    def with_pieces(self, vocab_size: int | None) -> Self:
        """Return these keys with another `data.vocab_size`."""
        return self.model_copy(update={"data": _GivenData(vocab_size=vocab_size)})


@dataclass(frozen=True)
class Fit:
    """A model of one width, and the run that the time allows it."""

    given: Given
    corpus: CorpusSize
    machine: Machine
    width: int

    @classmethod
    def best(cls, given: Given, corpus: CorpusSize, machine: Machine) -> Self:
        """Return the widest model that the run has the time to train, and that the corpus has the text for."""
        narrowest = cls(given, corpus, machine, given.model.d_model or _WIDTHS[0])
        if given.model.d_model:
            return narrowest
        fits = (replace(narrowest, width=width) for width in reversed(_WIDTHS))
        return next((fit for fit in fits if fit._is_affordable), narrowest)

    @property
    def _is_affordable(self) -> bool:
        """Whether the run has enough tokens for each weight of the layers, and the corpus enough text.

        The exponents lead from the measured runs to 20 tokens a weight at 1B, and to the paper's `big` for WMT14.
        """
        weights = self._layer_weights
        has_time = self.tokens / weights >= 5 * (weights / 2e6) ** 0.22
        has_text = weights <= 50 * self.corpus.tokens**0.8
        return has_time and has_text

    @property
    def _shape(self) -> dict[str, int]:
        """The sizes of the layers. A decoder's layer costs more than an encoder's, and gains less."""
        shape = {
            "encoder_layers": min(max(round(self.width / 64), 2), _MOST_LAYERS),
            "decoder_layers": min(max(round(self.width / 96), 2), _MOST_LAYERS),
            "d_model": self.width,
            "d_ff": 8 * math.ceil(self.width * 7 / 32),
        }
        unused = {f"{stack}_layers": 0 for stack in ("encoder", "decoder") if stack not in self.given.task.cls.stacks}
        return shape | self.given.model.model_dump(exclude_none=True) | unused

    @property
    def _heads(self) -> int:
        """A power of two, which tensor ranks can divide, with a size from 64 to 128 where the width allows."""
        heads = 1
        while self.width % (4 * heads) == 0 and (heads == 1 or self.width >= 128 * heads):
            heads *= 2
        return heads

    @property
    def _layer_weights(self) -> int:
        shape = self._shape
        attention = 4 * self.width**2
        feed_forward = 3 * self.width * shape["d_ff"]
        layers = shape["encoder_layers"] + shape["decoder_layers"]
        crossing = shape["decoder_layers"] if shape["encoder_layers"] else 0
        return max(layers, 1) * (attention + feed_forward) + crossing * attention

    @property
    def _seconds(self) -> float:
        return 60 * (self.given.train.minutes or 1)

    def _seconds_a_token(self, pieces: float) -> float:
        """Return the time of the arithmetic for a token on each side, if the vocabulary has so many pieces."""
        outputs = 0 if self.given.task.cls.has_labels else pieces
        return 6 * (self._layer_weights + outputs * self.width) / self.machine.flops(self.width)

    @property
    def _most_tokens(self) -> float:
        return _MOST_PASSES * self.corpus.tokens

    @property
    def _tokens_in_time(self) -> float:
        """The tokens a side that the time allows."""
        step_seconds = self.machine.step_overhead + self.batch_tokens * self._seconds_a_token(self.pieces)
        return self._seconds / step_seconds * self.batch_tokens

    @property
    def ends_early(self) -> bool:
        """Whether the time allows more passes over the corpus than are of use."""
        return self._tokens_in_time > self._most_tokens

    @property
    def tokens(self) -> float:
        """The tokens a side that the run is expected to train on."""
        return min(self._tokens_in_time, self._most_tokens)

    @property
    def passes(self) -> float:
        """The passes over the corpus that the run is expected to make."""
        return self.tokens / self.corpus.tokens

    @property
    def pieces(self) -> int:
        """The size of the vocabulary, which grows with the distinct text that the run sees."""
        if self.given.data.vocab_size:
            return self.given.data.vocab_size
        seen = min(self.corpus.tokens, self._seconds / self._seconds_a_token(8000))
        fewest = _RESERVED_PIECES + self.corpus.symbols
        most = fewest + self.corpus.words // 4  # SentencePiece finds no more in a very small corpus
        return min(max(_looked_up(_PIECES_FROM_TOKENS, seen), fewest), most)

    @property
    def batch_tokens(self) -> int:
        """The tokens of a step: about as many as the run's steps, or more to fill the devices, if the corpus allows."""
        tokens = min(self._seconds / self._seconds_a_token(self.pieces), self._most_tokens)
        wanted = max(math.sqrt(tokens), self.machine.fewest_batch_tokens)
        wanted = max(min(wanted, self.corpus.tokens / 100), 1024)
        return self.given.train.batch_tokens or 256 * round(wanted / 256)

    @property
    def steps(self) -> int:
        """The steps that the run is expected to take. Its start is timed for the true count."""
        return self._steps_of(self.tokens)

    def _steps_of(self, tokens: float) -> int:
        return max(round(tokens / self.batch_tokens), _FEWEST_STEPS)

    def values(self) -> dict[str, dict[str, Any]]:
        """Return the settings, by section."""
        dropout = _looked_up(_DROPOUT_FROM_PASSES, self.passes)
        is_large = self.width >= _LARGE_WIDTH
        rate = min(0.01 * math.sqrt(128 / self.width * 3000 / self.steps), 0.015)
        values: dict[str, dict[str, Any]] = {
            "data": {
                "vocab_size": self.pieces,
                "vocab_type": "unigram",
                "vocab_sample": max(_SAMPLE_PAIRS_A_PIECE * self.pieces, 20_000),
                "short_first": self._short_examples,
            },
            "model": {
                **self._shape,
                "heads": self._heads,
                "dropout": dropout,
                "norm": "pre",
                "activation": "swiglu",
                "positions": "rotary",
                "tie_embeddings": bool(dropout) and not is_large,
            },
            "optimizer": {
                "name": "muon",
                "lr": to_two_digits(rate),
                "warmup_steps": min(max(_rounded(self.steps / 30), 20), 4000),
                "schedule": "linear",
                "decay_fraction": 0.9,
                "clip_norm": 1.0,
                "groups": [{"parts": "embeddings", "lr_scale": 3, "weight_decay": 0.05}],
            },
            "train": {
                "steps": self.steps,
                "fitted_minutes": self.given.train.minutes,
                "most_steps": self._steps_of(self._most_tokens),
                "batch_tokens": self.batch_tokens,
                "label_smoothing": 0.1 if dropout else 0.0,
                "validate_every": min(_rounded(self.steps / 3), 5000),
                "checkpoint_every": min(_rounded(self.steps / 15), 1000),
            },
            "average": {"last": 1},  # the rate falls to zero, so an average would only bring in worse weights
            "decode": {"length_penalty": 1.4, "early_stopping": True},
        }
        values = merged(values, _FOR_LARGE_MODELS if is_large else _FOR_SMALL_MODELS)
        return merged(values, self.given.task.cls.defaults)

    @property
    def _short_examples(self) -> int:
        """The short examples to begin with: about 500 steps' worth, but no great part of the run or of the corpus."""
        if "alignments" not in self.given.task.cls.accepts:  # they are for learning alignments
            return 0
        seen = self.passes * self.corpus.examples
        return _rounded(min(30 * self.batch_tokens, seen / 3, self.corpus.examples / 2))


def _looked_up(table: dict[float, Value], amount: float) -> Value:
    """Return the value of the first row whose threshold this amount reaches."""
    return next(value for least, value in table.items() if amount >= least)


def to_two_digits(number: float) -> float:
    """Return the nearest number that has two significant digits."""
    return float(f"{number:.2g}")


def _rounded(number: float) -> int:
    """Return the nearest whole number that has two significant digits."""
    return round(to_two_digits(number))
