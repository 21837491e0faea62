"""From the host's arrays to what the kernels take."""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """0 or -inf, to add to attention's scores."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)
