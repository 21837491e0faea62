"""DeepSpeed, imported quietly and started."""

import logging
import sys
from collections import defaultdict

# DeepSpeed warns, as it is imported, about each accelerator that the machine lacks.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)

# It would also import MLflow, if that is installed, for its autotuner. That takes over a second on every rank.
_mlflow = sys.modules.setdefault("mlflow", None)  # type: ignore[arg-type]

import deepspeed  # noqa: E402
from deepspeed.runtime import compiler  # noqa: E402

# Its own Muon is never run here. Marking that for compiling would import Inductor, in most of a second.
compiler.compile = lambda: compiler.dummy_decorator

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: E402 (else every forked rank imports it in step 1)
import deepspeed.runtime.zero.stage3  # noqa: E402

if _mlflow is None:
    del sys.modules["mlflow"]


def start_deepspeed() -> None:
    """Join DeepSpeed to the process group that is already there."""
    deepspeed.ops.__compatible_ops__ = defaultdict(bool)  # finding out, or using one, would call a C++ compiler
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # on a CPU it may be slow, but it is right
    deepspeed.init_distributed()
