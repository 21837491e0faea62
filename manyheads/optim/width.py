"""Maximal-update scaling (Yang et al., 2022), so that the rate that is best at `optimizer.base_width` is best at any.

It usually multiplies the logits by a constant. Here the last norm's gain carries that, so the model computes what any
other does, and decodes and exports as they do.
"""

from manyheads.config.model import ModelConfig
from manyheads.config.optimizer import OptimizerConfig
from manyheads.model.structure import last_norm
from manyheads.optim.base import ParameterKind


def rate_scale(optimizer: OptimizerConfig, model: ModelConfig, name: str, kind: ParameterKind) -> float:
    """An embedding is stored divided by the root of the width, so its rate is too."""
    if kind == "hidden":
        return _widening(optimizer, model) ** -optimizer.cls.width_exponent
    return (
        _widening(optimizer, model) ** -0.5 if name.startswith("embeddings.") else initial_scale(optimizer, model, name)
    )


def initial_scale(optimizer: OptimizerConfig, model: ModelConfig, name: str) -> float:
    carries = name.startswith(f"{last_norm(model)}.") and not model.scale_output
    return _widening(optimizer, model) ** -0.5 if carries else 1.0


def _widening(optimizer: OptimizerConfig, model: ModelConfig) -> float:
    return model.d_model / (optimizer.base_width or model.d_model)
