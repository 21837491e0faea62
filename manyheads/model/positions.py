"""Positional encodings (section 3.5): places [tokens] -> [tokens, d_model]."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manyheads.config.schema import ModelConfig
from manyheads.parallel.parameters import Init, new_parameter


class Sinusoids(nn.Module):
    table: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        features = np.arange(config.d_model)
        angles = np.arange(config.max_positions)[:, None] / 10000 ** (features // 2 * 2 / config.d_model)
        table = np.where(features % 2 == 0, np.sin(angles), np.cos(angles))
        self.register_buffer("table", torch.from_numpy(table).float(), persistent=False)

    def forward(self, places: Tensor) -> Tensor:
        if self.table.device != places.device:  # ZeRO 3 moves parameters to the device, but not buffers
            self.table = self.table.to(places.device)
        return F.embedding(places, self.table)


class LearnedPositions(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = new_parameter((config.max_positions, config.d_model), Init("normal", (config.d_model**-0.5,)))

    def forward(self, places: Tensor) -> Tensor:
        return F.embedding(places, self.weight)


POSITIONS = {"sinusoidal": Sinusoids, "learned": LearnedPositions}
