"""Imports that the test process makes once, since each command and each rank that it forks would make them again."""

import importlib
import pkgutil
from contextlib import suppress

from manyheads.workflow.stages import TRAINING_MODULES

# These would bring in transformers or Triton, which few commands need.
LEFT_OUT = ("manyheads.__main__", "manyheads.interop", "manyheads.backends.tile_kernels")

# What other libraries import only when it is used. A version that lacks one of them is no fault.
IMPORTED_LATE = (
    "deepspeed.comm.mori",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.determinism",
    "deepspeed.runtime.quantization.config",
    "language_data.names",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "multiprocessing.popen_fork",
    "multiprocessing.synchronize",
    "numpy.ma",
    "sacrebleu.tokenizers.tokenizer_13a",
    "sentencepiece.sentencepiece_model_pb2",
    "tensorboard.plugins.hparams.api_pb2",
    "tensorboard.plugins.hparams.metadata",
    "torch.profiler._cupti_monitor",
)


def import_package(name):
    """Import a package of ours and all that is in it, but for the modules that are left out."""
    module = importlib.import_module(name)
    for found in pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}."):
        if found.name not in LEFT_OUT:
            import_package(found.name)


def preload_commands():
    """Import what training, decoding and scoring need."""
    for name in TRAINING_MODULES:
        importlib.import_module(name)
    import_package("manyheads")
    for name in IMPORTED_LATE:
        with suppress(ImportError):
            importlib.import_module(name)
