"""The `average` section of a config."""

from manyheads.config.policy import setting
from manyheads.config.section import (
    Count,
    Section,
)


class AverageConfig(Section):
    last: Count = setting(5, "The number of recent checkpoints that are averaged into the model.")
    best: Count | None = setting(
        None, "If this is set, that many checkpoints with the best validation scores are averaged instead."
    )
