"""How much a model's loss on some examples owes to each of its layers, heads and feed-forward units."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from manyheads.config.model import LayerSpec
from manyheads.data.loader.stream import MicroBatch
from manyheads.model.inference import Inference
from manyheads.model.losses.base import Output
from manyheads.model.structure import SIDES

Layers = dict[str, list[LayerSpec]]  # by stack


class Importance:
    """The model is whole, on one device. Layers that it gives up are left out of all later measures."""

    def __init__(self, model: Inference, micro_batches: Sequence[MicroBatch], loss: Callable[[Output], Tensor]) -> None:
        self._model, self._batches = model.model, [replace(model.batch(each), loss=loss) for each in micro_batches]

    @property
    def layers(self) -> Layers:
        return {stack: getattr(self._model.stages[0], stack) for stack in SIDES}

    def give_up_layers(self, wanted: dict[str, int]) -> None:
        """One at a time, each time the one without which the loss is least."""
        while choices := [
            self.layers | {stack: [each for each in own if each != number]}
            for stack, own in self.layers.items()
            for number in own
            if len(own) > wanted[stack]
        ]:
            self._use(min(choices, key=self._loss_with))

    def of_inputs(self, matrices: Sequence[str], parts: dict[str, int]) -> dict[str, np.ndarray]:
        """For matrices [inputs, outputs], by each of `parts` equal runs of their inputs.

        It is the gradient of a gate on that run (Michel et al., 2019), whose size is summed over the batches.
        """
        weights = [self._model.get_parameter(f"{name}.weight").requires_grad_() for name in matrices]
        totals = {name: np.zeros(parts[name]) for name in matrices}
        for batch in self._batches:
            gradients = torch.autograd.grad(self._model(batch), weights)
            for name, weight, gradient in zip(matrices, weights, gradients, strict=True):
                totals[name] += (weight.detach() * gradient).reshape(parts[name], -1).sum(1).abs().cpu().numpy()
        return totals

    def _use(self, layers: Layers) -> None:
        self._model.stages[0] = self._model.stages[0]._replace(encoder=layers["encoder"], decoder=layers["decoder"])

    @torch.no_grad()
    def _loss_with(self, layers: Layers) -> float:
        self._use(layers)
        return sum(self._model(batch).item() for batch in self._batches)
