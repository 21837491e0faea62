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
    """A measure of which layers, heads and units a model needs most, by its loss on some batches.

    The model is whole, on one device. Layers that it gives up are left out of all later measures.
    """

    def __init__(self, model: Inference, micro_batches: Sequence[MicroBatch], loss: Callable[[Output], Tensor]) -> None:
        self._model = model.model
        self._batches = [replace(model.batch(batch), loss=loss) for batch in micro_batches]

    @property
    def layers(self) -> Layers:
        """The layers that the model still runs, by stack."""
        return {stack: getattr(self._model.stages[0], stack) for stack in SIDES}

    def give_up_layers(self, wanted: dict[str, int]) -> None:
        """Drop layers until each stack has its `wanted` count, each time the one without which the loss is least."""
        while candidates := self._with_one_layer_fewer(wanted):
            self._use(min(candidates, key=self._loss_with))

    def _with_one_layer_fewer(self, wanted: dict[str, int]) -> list[Layers]:
        """Return every way to leave out one layer of a stack that has more than are wanted."""
        candidates = []
        for stack, layers in self.layers.items():
            if len(layers) > wanted[stack]:
                for dropped in layers:
                    candidates.append(self.layers | {stack: [layer for layer in layers if layer != dropped]})
        return candidates

    def of_inputs(self, matrices: Sequence[str], parts: dict[str, int]) -> dict[str, np.ndarray]:
        """Return, for each named matrix [inputs, outputs], the importance of each of `parts` equal runs of its inputs.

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
        """Have the model run only these layers from now on."""
        self._model.stages[0] = self._model.stages[0]._replace(encoder=layers["encoder"], decoder=layers["decoder"])

    @torch.no_grad()
    def _loss_with(self, layers: Layers) -> float:
        """Switch the model to these layers, and return its loss summed over the batches."""
        self._use(layers)
        return sum(self._model(batch).item() for batch in self._batches)
