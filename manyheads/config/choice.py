"""A config's choice at a seam: a name, or a mapping of the `name` and that class's settings."""

import json
import re
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import ValidationError, model_serializer, model_validator

from manyheads.config import seams
from manyheads.config.section import Section

if TYPE_CHECKING:
    from manyheads.config.schema import Config


class Configurable:
    """The base of every seam's interface. A class with settings nests its own `Settings`, a `manyheads.Settings`."""

    Settings: ClassVar[type[Section]] = Section
    settings: Any

    @classmethod
    def check(cls, config: "Config") -> None:
        """Raise a `UserError` if the rest of the config does not suit this class. It runs before a job is queued."""


class SeamChoice(Section, extra="allow"):
    seam: ClassVar[seams.Seam]
    name: str
    without_settings: ClassVar[tuple[str, ...]] = ()  # names besides the default whose classes need not be imported

    @property
    def cls(self) -> Any:
        return self.seam.find(self.name)

    @property
    def settings(self) -> Any:
        return self.cls.Settings(**self.model_extra or {})

    def build(self, *arguments: Any) -> Any:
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
        """Defaults are filled in, so that a run records the values that it had."""
        values = {"name": given} if isinstance(given, str) else given
        default = cls.model_fields["name"].default
        if not isinstance(values, dict) or not isinstance(name := values.get("name", default), str):
            return values
        settings = {key: value for key, value in values.items() if key not in cls.model_fields}
        if name in (default, *cls.without_settings) and not settings:  # importing its class would bring in torch
            return values
        schema = cls.seam.find(name).Settings
        if schema.model_fields and (unknown := settings.keys() - schema.model_fields.keys()):
            raise ValueError(f"{name} has no setting {min(unknown)}: it has {', '.join(schema.model_fields)}")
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
        return self.name if (values := dump(self)).keys() == {"name"} else values


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    is_literal = isinstance(value, str) and re.fullmatch(
        r"true|false|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", value, re.ASCII
    )
    return json.loads(value) if is_literal else value


class AttentionChoice(SeamChoice):
    seam = seams.ATTENTIONS
    name: str = "multi_head"


class FeedForwardChoice(SeamChoice):
    seam = seams.FEED_FORWARDS
    name: str = "dense"


class PositionsChoice(SeamChoice):
    seam = seams.POSITIONS
    name: str = "sinusoidal"
    without_settings = ("learned", "rotary", "relative")


class LayerChoice(SeamChoice):
    seam = seams.LAYERS
    name: str = "residual"
    without_settings = ("reversible",)


class LossChoice(SeamChoice):
    seam = seams.LOSSES
    name: str = "cross_entropy"

    def check(self, config: "Config") -> None:
        """A loss is cheap to build, so its `check` may be an ordinary method that reads its settings."""
        self.build(config.train).check(config)


class TaskChoice(SeamChoice):
    seam = seams.TASKS
    name: str = "translation"


class TokenizerChoice(SeamChoice):
    seam = seams.TOKENIZERS
    name: str = "bpe"


class MetricChoice(SeamChoice):
    seam = seams.METRICS


class CallbackChoice(SeamChoice):
    seam = seams.CALLBACKS
