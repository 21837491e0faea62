"""A config's choice at a seam: a name, or a mapping of the `name` and that class's settings."""

import difflib
import json
import re
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, FiniteFloat, ValidationError, model_serializer, model_validator

from manyheads.config import seams
from manyheads.config.section import OneOrMore, Section

if TYPE_CHECKING:
    from manyheads.config.schema import Config

LearnsFrom = Literal["targets", "preferences", "preferences and a reference", "samples"]


class Configurable:
    """The base of every seam's interface. A class with settings nests its own `Settings`, a `manyheads.Settings`."""

    Settings: ClassVar[type[Section]] = Section
    settings: Any

    @classmethod
    def check(cls, config: "Config") -> None:
        """Raise a `UserError` if the rest of the config does not suit this class. It runs before a job is queued."""


class SeamChoice(Section, extra="allow"):
    """The class that a config has chosen at a seam, by name, with that class's settings."""

    seam: ClassVar[seams.Seam]
    name: str
    without_settings: ClassVar[tuple[str, ...]] = ()  # names besides the default whose classes need not be imported

    @property
    def cls(self) -> Any:
        """The chosen class."""
        return self.seam.find(self.name)

    @property
    def settings(self) -> Any:
        """The chosen class's settings, as an instance of its `Settings`."""
        return self.cls.Settings(**self.model_extra or {})

    def build(self, *arguments: Any) -> Any:
        """Return an instance of the chosen class, made with these arguments and then its settings."""
        return self.cls(*arguments, self.settings)

    def check(self, config: "Config") -> None:
        """Have the chosen class refuse a config that does not suit it."""
        self.cls.check(config)

    def __eq__(self, other: object) -> bool:
        """A choice also equals its name, so that a layer may ask whether `config.positions == "rotary"`."""
        return self.name == other if isinstance(other, str) else super().__eq__(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    @model_validator(mode="before")
    @classmethod
    def _with_checked_settings(cls, given: Any) -> Any:
        """Check the settings against the class's, and fill in their defaults so that a run records them."""
        values = {"name": given} if isinstance(given, str) else given
        if not isinstance(values, dict):
            return values
        default = cls.model_fields["name"].default
        name = values.get("name", default)
        if not isinstance(name, str):
            return values
        settings = {key: value for key, value in values.items() if key not in cls.model_fields}
        if name in (default, *cls.without_settings) and not settings:  # importing its class would bring in torch
            return values
        schema = cls.seam.find(name).Settings
        unknown = settings.keys() - schema.model_fields.keys()
        if schema.model_fields and unknown:
            key = min(unknown)
            nearest = difflib.get_close_matches(key, [*schema.model_fields, *cls.model_fields.keys() - {"name"}], n=1)
            if not cls.model_fields.keys() & nearest:  # a slip for one of the section's own keys is reported below
                raise ValueError(f"{name} has no setting {key}: it has {', '.join(schema.model_fields)}")
        if taken := schema.model_fields.keys() & cls.model_fields.keys():
            raise ValueError(f"{name} has a setting {min(taken)}, but {cls.seam.key}.{min(taken)} is a key already")
        try:  # a config's values come as text, which a field such as `Literal[1, 2]` or `list` would not convert
            checked = schema.model_validate(_typed(settings))
        except ValidationError as error:
            as_text = settings.keys() & {problem["loc"][0] for problem in error.errors() if problem["loc"]}
            checked = schema.model_validate(_typed(settings) | {key: settings[key] for key in as_text})
        return values | checked.model_dump(mode="json")

    @model_serializer(mode="wrap")
    def _as_short_as_can_be(self, dump: Any) -> Any:
        """Write a choice that has no settings as its name alone."""
        values = dump(self)
        return self.name if values.keys() == {"name"} else values


def _typed(value: Any) -> Any:
    """Return the values with each text that spells a number, `true` or `false` converted to that."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    is_literal = isinstance(value, str) and re.fullmatch(
        r"true|false|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", value, re.ASCII
    )
    return json.loads(value) if is_literal else value


class AttentionChoice(SeamChoice):
    """A kind of self-attention."""

    seam = seams.ATTENTIONS
    name: str = "multi_head"


class FeedForwardChoice(SeamChoice):
    """A kind of feed-forward sublayer."""

    seam = seams.FEED_FORWARDS
    name: str = "dense"


class PositionsChoice(SeamChoice):
    """A position encoding."""

    seam = seams.POSITIONS
    name: str = "sinusoidal"
    without_settings = ("learned", "rotary", "relative")


class LayerChoice(SeamChoice):
    """A way to join a layer's sublayers."""

    seam = seams.LAYERS
    name: str = "residual"
    without_settings = ("reversible",)


class LossChoice(SeamChoice):
    """A training loss."""

    seam = seams.LOSSES
    name: str = "cross_entropy"

    @property
    def learns_from(self) -> LearnsFrom:
        """What the loss learns from. The default's class is not asked, since that would bring in torch."""
        return "targets" if self.name == "cross_entropy" else self.cls.learns_from

    def check(self, config: "Config") -> None:
        """A loss is cheap to build, so its `check` may be an ordinary method that reads its settings."""
        self.build(config.train).check(config)


class TaskChoice(SeamChoice):
    """A task."""

    seam = seams.TASKS
    name: str = "translation"


class TokenizerChoice(SeamChoice):
    """A kind of tokenizer."""

    seam = seams.TOKENIZERS
    name: str = "bpe"


class MetricChoice(SeamChoice):
    """A metric."""

    seam = seams.METRICS


class RewardChoice(SeamChoice):
    """A metric or a function that scores each output, with its weight in the reward."""

    seam = seams.REWARDS
    weight: FiniteFloat = 1.0


Rewarded = Annotated[OneOrMore[RewardChoice], Field(min_length=1)]


class CallbackChoice(SeamChoice):
    """A callback."""

    seam = seams.CALLBACKS
