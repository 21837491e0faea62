"""The `decode` section of a config. The defaults are the paper's."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from manyheads.config import limits
from manyheads.config.policy import setting
from manyheads.config.section import (
    Count,
    CountOrZero,
    Section,
    Seed,
    TokenCount,
)

SAMPLING_KEYS = ("temperature", "top_k", "top_p", "mbr")


class DecodeConfig(Section):
    beam: Annotated[int, Field(gt=0, le=limits.MOST_BEAM)] = setting(4, "The beam size. 1 is greedy decoding.")
    length_penalty: Annotated[float, Field(ge=0, le=10)] = setting(0.6, "The exponent in `((5 + n) / 6)^0.6`.")
    length_penalty_form: Literal["paper", "power"] = setting(
        "paper", "`paper` is the form above, and `power` is `n^0.6`, as in transformers."
    )
    max_extra_tokens: CountOrZero = setting(
        50,
        "How much longer than its input an output may be; for parsing the default is 300. For `generate`, the "
        "tokens to add.",
    )
    min_tokens: CountOrZero = setting(0, "The fewest tokens in an output, without its end token.")
    max_tokens: Count | None = setting(None, "The most tokens in an output, without its end token.")
    no_repeat_ngram: CountOrZero = setting(0, "Above 0, an output has no run of this many tokens twice.")
    early_stopping: bool | Literal["never"] = setting(
        "never",
        "As in transformers, true ends a search once a beam of hypotheses has finished, and false once none that is "
        "open looks better. `never` goes on while any could be better.",
    )
    batch_size: TokenCount = setting(64, "Sentences decoded at once by each copy of the model.")
    temperature: PositiveFloat | None = setting(
        None, "Sample with this temperature, in place of searching. Validation always searches."
    )
    top_k: Count | None = setting(None, "Sample from this many of the likeliest tokens.")
    top_p: Annotated[float, Field(gt=0, le=1)] | None = setting(
        None, "Sample from the likeliest tokens that together have this probability."
    )
    seed: Seed = setting(1, "The seed of the sampling.")
    mbr: Annotated[int, Field(ge=2, le=limits.MOST_SAMPLES)] | None = setting(
        None, "The number of samples for minimum-Bayes-risk decoding."
    )

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError(f"decode.min_tokens={self.min_tokens} is over decode.max_tokens={self.max_tokens}")
        return self

    @property
    def samples(self) -> bool:
        return bool(self.temperature or self.top_k or self.top_p or self.mbr)

    def penalty(self, length: int) -> float:
        """What the log-probability of this many tokens is divided by."""
        return ((5 + length) / 6 if self.length_penalty_form == "paper" else length) ** self.length_penalty

    def searching(self, beam: int) -> Self:
        return self.model_copy(update={"beam": beam} | dict.fromkeys(SAMPLING_KEYS))
