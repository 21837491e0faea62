"""Changes of settings in the course of a run."""

import json
from typing import Any

from pydantic import create_model, model_serializer

from manyheads.config.data import DataConfig
from manyheads.config.model import ModelConfig
from manyheads.config.optimizer import OptimizerConfig
from manyheads.config.policy import keys_with, setting
from manyheads.config.section import Count, Section
from manyheads.config.train import TrainConfig

_SECTIONS: dict[str, type[Section]] = {
    "data": DataConfig,
    "model": ModelConfig,
    "optimizer": OptimizerConfig,
    "train": TrainConfig,
}
PHASE_KEYS = {name: keys_with(section, on_resume="phase") for name, section in _SECTIONS.items()}


class _Changes(Section):
    @model_serializer(mode="wrap")
    def _only_those_given(self, dump: Any) -> Any:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


def _changes_to(section: str, class_name: str) -> Any:
    """Return a class for the keys of a section that a phase may change. Pickling finds it by `class_name`."""
    fields: Any = {
        key: (field.annotation, field)
        for key, field in _SECTIONS[section].model_fields.items()
        if key in PHASE_KEYS[section]
    }
    return create_model(class_name, __base__=_Changes, __module__=__name__, **fields)


_DataChanges: Any = _changes_to("data", "_DataChanges")
_ModelChanges: Any = _changes_to("model", "_ModelChanges")
_OptimizerChanges: Any = _changes_to("optimizer", "_OptimizerChanges")
_TrainChanges: Any = _changes_to("train", "_TrainChanges")


class Phase(Section):
    """Settings that hold from the step after this one."""

    after: Count = setting(..., "The last step with the settings before this phase.")
    data: _DataChanges = _DataChanges()
    model: _ModelChanges = _ModelChanges()
    optimizer: _OptimizerChanges = _OptimizerChanges()
    train: _TrainChanges = _TrainChanges()

    def changes(self, section: str) -> dict[str, Any]:
        given = getattr(self, section)
        return {key: getattr(given, key) for key in given.model_fields_set}

    def __str__(self) -> str:
        sections = self.model_dump(mode="json", exclude={"after"}, exclude_none=True).items()
        return ", ".join(
            f"{name}.{key}={json.dumps(value)}" for name, values in sections for key, value in values.items()
        )
