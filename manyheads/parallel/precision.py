"""Number formats."""

from typing import cast

import torch

from manyheads.config.schema import Precision
from manyheads.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(asked: str, device: torch.device) -> Precision:
    """`auto` is fp32 on a CPU; on a GPU it is bf16, or fp16 where the GPU has no bf16."""
    lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    if asked == "auto":
        return "fp32" if device.type != "cuda" else "fp16" if lacks_bf16 else "bf16"
    if asked not in DTYPES:
        raise UserError(f"the precision must be auto, fp32, bf16 or fp16, not {asked!r}")
    if asked == "bf16" and lacks_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16: set the precision to fp16")
    return cast(Precision, asked)
