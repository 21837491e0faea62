"""Train the Transformer of "Attention Is All You Need", and translate with it. Only these names are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from manyheads.errors import Failure, UserError

__version__ = "0.2.0"

if TYPE_CHECKING:
    from manyheads.api import Run, evaluate, load, run, train
    from manyheads.config.section import Settings
    from manyheads.data.examples import Examples, Sentences
    from manyheads.data.tokenizers.base import Tokenizer
    from manyheads.decoding.ensemble import PairScore, Translation
    from manyheads.documents.details import Details
    from manyheads.inference.translator import Predictor, Translator
    from manyheads.interop.families.base import Family
    from manyheads.metrics.base import Metric
    from manyheads.model.attention.base import Attention
    from manyheads.model.attention.multi_head import MultiHeadAttention
    from manyheads.model.batch import Tokens
    from manyheads.model.feed_forward.base import FeedForward
    from manyheads.model.feed_forward.dense import Dense
    from manyheads.model.losses.base import Loss, Output
    from manyheads.model.positions.base import Positions
    from manyheads.model.sublayer import Site
    from manyheads.optim.base import Optimizer
    from manyheads.parallel.parameters import Init
    from manyheads.tasks.base import Prediction, Task
    from manyheads.tasks.sequence_to_sequence import SequenceToSequence
    from manyheads.tasks.translation import TranslationTask
    from manyheads.training.callbacks.base import Callback

_HOMES = {
    "api": ("Run", "evaluate", "load", "run", "train"),
    "config.section": ("Settings",),
    "data.examples": ("Examples", "Sentences"),
    "model.positions.base": ("Positions",),
    "tasks.translation": ("TranslationTask",),
    "data.tokenizers.base": ("Tokenizer",),
    "decoding.ensemble": ("PairScore", "Translation"),
    "documents.details": ("Details",),
    "interop.families.base": ("Family",),
    "metrics.base": ("Metric",),
    "model.attention.base": ("Attention",),
    "model.attention.multi_head": ("MultiHeadAttention",),
    "model.batch": ("Tokens",),
    "model.feed_forward.base": ("FeedForward",),
    "model.feed_forward.dense": ("Dense",),
    "model.losses.base": ("Loss", "Output"),
    "model.sublayer": ("Site",),
    "optim.base": ("Optimizer",),
    "parallel.parameters": ("Init",),
    "tasks.base": ("Prediction", "Task"),
    "tasks.sequence_to_sequence": ("SequenceToSequence",),
    "training.callbacks.base": ("Callback",),
    "inference.translator": ("Predictor", "Translator"),
}
__all__ = ["Failure", "UserError", "__version__", *(name for names in _HOMES.values() for name in names)]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"manyheads.{module}"), name)
    raise AttributeError(f"module 'manyheads' has no attribute {name!r}")
