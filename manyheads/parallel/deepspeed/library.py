"""DeepSpeed, imported quietly and started."""

import logging
from collections import defaultdict

# DeepSpeed warns, as it is imported, about each accelerator that the machine lacks.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)

import deepspeed  # noqa: E402
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: E402 (else every forked rank imports it in step 1)
import deepspeed.runtime.zero.stage3  # noqa: E402


def start_deepspeed() -> None:
    """Join DeepSpeed to the process group that is already there."""
    deepspeed.ops.__compatible_ops__ = defaultdict(bool)  # finding out, or using one, would call a C++ compiler
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # on a CPU it may be slow, but it is right
    deepspeed.init_distributed()
