"""The trial of compiled layers against eager ones.

It builds one layer of each kind with random weights, apart from the engine. So it works under any ZeRO stage, a
failure leaves nothing behind, and a pipeline's stages compile side by side. The model then reuses what was compiled.
"""

import logging
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from manyheads.data.loader.stream import MicroBatch
from manyheads.errors import first_line_of
from manyheads.model.transformer import Transformer
from manyheads.optim.update_rule import is_frozen
from manyheads.parallel.deepspeed.settings import zero_stage
from manyheads.parallel.deepspeed.zero3 import hold_parameters_as_zero3_does
from manyheads.parallel.parameters import marked, materialize, placement_of
from manyheads.parallel.watchdog import beat
from manyheads.training.routes.trial import (
    Trial,
    difference,
    pass_tokens,
    random_examples,
    random_lengths,
    random_values,
)
from manyheads.training.trainer import Trainer

log = logging.getLogger(__name__)

_OUTPUT_TOLERANCE = 0.03
# Rounding turns a few ReLU units on or off, and each of those changes its whole part of a gradient.
_GRADIENT_TOLERANCE = 0.2
_PATTERN = 100_003  # random values that fill a parameter by repeating. The count is prime, so no two rows are alike
_GRADIENT_SCALE = 1 / 16  # so that fp16's sums do not overflow


class _OneLayer:
    """A stage of one layer, with any embedding before it, and its inputs. Layers are numbered as in `structure.py`."""

    def __init__(self, trainer: Trainer, number: int) -> None:
        self._number = number
        self._model = trainer.new_model([range(number, number + 1)])
        trainer.limit_compiling(self._model)
        _give_random_weights(self._model, trainer)
        if zero_stage(trainer.config.parallel.zero, trainer.grid.gradients.size) == 3:  # or the run would compile again
            hold_parameters_as_zero3_does(self._model)
        # Inductor tunes its kernels for the first batch that it sees, so this one has the run's size.
        examples = random_examples(trainer, random_lengths(trainer, pass_tokens(trainer), seed=0), seed=0)
        self._batch = trainer.plain_batch(MicroBatch(examples), step=1)
        input_shape, output_shape = self._model.carried_shapes(self._batch)
        self._carried = random_values(trainer, *input_shape, seed=1)
        self._gradient = random_values(trainer, *output_shape, seed=2, scale=_GRADIENT_SCALE)

    def run(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Run both passes, and return the output and the gradients."""
        carried = self._carried.detach().requires_grad_() if len(self._carried) else None
        output = self._model(self._batch, carried)
        if output.requires_grad:
            output.backward(self._gradient if output.ndim else torch.full_like(output, _GRADIENT_SCALE))
        inputs = {**dict(self._model.named_parameters()), f"layer {self._number}'s input": carried}
        gradients = {
            f"the gradient of {name}": tensor.grad
            for name, tensor in inputs.items()
            if tensor is not None and tensor.grad is not None
        }
        self._model.zero_grad()
        return {f"the output of layer {self._number}": output.detach()}, gradients


def _give_random_weights(model: Transformer, trainer: Trainer) -> None:
    """Put a model from the meta device on this rank's device with random weights, frozen as the run's are."""
    for name, parameter in model.named_parameters():
        marked(parameter, is_frozen=is_frozen(trainer.config.train, name, placement_of(parameter)))
    materialize(model, trainer.grid.device, trainer.attention.dtype)
    for seed, parameter in enumerate(model.parameters()):
        count = parameter.numel()
        scale = trainer.config.model.d_model**-0.5 if parameter.ndim > 1 else 0.5
        pattern = random_values(trainer, min(count, _PATTERN), seed=seed, scale=scale)
        parameter.data.view(-1).copy_(pattern.repeat(-(-count // len(pattern)))[:count])


class LayersTrial(Trial):
    """The trial of compiled layers against eager ones, on one layer of each kind."""

    name = "layers"
    routes = ("compiled", "eager")

    def before_going_on(self, route: str, error: Exception) -> None:
        """Log the error at once if this rank has tensor peers, since the job may now hang.

        A tensor group's ranks compile the same code, so they fail alike. If not, this rank's peers wait for it.
        """
        grid = self.trainer.grid
        if grid.tensor.size > 1:
            advice = "If the job now hangs, set train.compile=false"
            log.error(
                "The %s layers failed on rank %d with %s. %s", route, grid.world.rank, first_line_of(error), advice
            )

    def fault(self, route: str) -> str | None:
        faults = []
        self.take(route)  # so that the batches are built as compiled layers get them
        for layer in self._layers():  # all of them even after a fault, since other ranks may not have seen it
            self.take("eager")
            expected_output, expected_gradients = layer.run()
            self.take(route)
            output, gradients = layer.run()
            faults.append(difference(output, expected_output, _OUTPUT_TOLERANCE))
            faults.append(difference(gradients, expected_gradients, _GRADIENT_TOLERANCE))
            beat()
        return next(filter(None, faults), None)

    def seconds(self, route: str) -> float:
        self.take(route)
        return sum(self.backend.seconds_of(layer.run) for layer in self._layers())

    def _layers(self) -> Iterator[_OneLayer]:
        """Build the first of each kind of layer that this rank has, but for those that are never compiled."""
        specs = self.trainer.spec.layers
        first_of_kind: dict[tuple, int] = {}
        for number in chain.from_iterable(self.trainer.own_stages):
            if number == len(specs):
                first_of_kind[("output",)] = number
            elif specs[number].kind.cls.can_compile(specs[number]):
                kind = (specs[number].stack, specs[number].window, number in self.trainer.recomputed)
                first_of_kind.setdefault(kind, number)
        for number in first_of_kind.values():
            yield _OneLayer(self.trainer, number)
