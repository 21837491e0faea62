"""Train the Transformer of "Attention Is All You Need", and translate with it."""

from typing import TYPE_CHECKING, Any

from manyheads.errors import UserError

if TYPE_CHECKING:
    from manyheads.evaluation.translator import PairScore, Prediction, Predictor, Translation, Translator

__all__ = ["PairScore", "Prediction", "Predictor", "Translation", "Translator", "UserError"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name in __all__:
        from manyheads.evaluation import translator

        return getattr(translator, name)
    raise AttributeError(f"module 'manyheads' has no attribute {name!r}")
