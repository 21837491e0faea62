"""Maximal-update scaling (Yang et al., 2022), so that the rate that is best at `optimizer.base_width` is best at any.

It usually multiplies the logits by a constant. Here the last norm's gain carries that, so the model computes what any
other does, and decodes and exports as they do.
"""

from manyheads.config.schema import Config
from manyheads.model.structure import last_norm
from manyheads.optim.base import ParameterKind


def rate_scale(config: Config, name: str, kind: ParameterKind) -> float:
    """An embedding is stored divided by the root of the width, so its rate is too."""
    if kind == "hidden":
        return _widening(config) ** -config.optimizer.cls.width_exponent
    return _widening(config) ** -0.5 if name.startswith("embeddings.") else initial_scale(config, name)


def initial_scale(config: Config, name: str) -> float:
    carries = name.startswith(f"{last_norm(config.model)}.") and not config.model.scale_output
    return _widening(config) ** -0.5 if carries else 1.0


def _widening(config: Config) -> float:
    return config.model.d_model / (config.optimizer.base_width or config.model.d_model)
