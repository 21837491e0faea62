"""From the host's arrays to what the kernels take."""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return an array as a tensor on the device, without waiting for the copy. On the CPU they share memory."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask to add to attention's scores: 0 where `allowed`, and -inf elsewhere."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)
