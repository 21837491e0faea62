"""torch.compile for training on a GPU: a few graphs, each for every layer and every shape.

A CPU runs eagerly: its time is in matrix products, and a cold compile there takes minutes and a C++ compiler.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

log = logging.getLogger(__name__)

_backend: str | None = None


def start_compiling(device: torch.device) -> None:
    """For the rest of this process, if a trial shows that it works here."""
    if device.type != "cuda":
        return
    try:
        torch.compile(lambda x: (x + 1).relu())(torch.zeros(8, device=device))
    except Exception as error:  # no C compiler, no Python headers, or a GPU too old for Triton
        log.info("The layers run eagerly, because nothing can be compiled here (%s)", type(error).__name__)
        return
    log.info("Compiling the layers, which slows the first steps; train.compile=false turns that off")
    torch._dynamo.config.suppress_errors = True  # what fails to compile runs eagerly, with a warning
    use_backend("inductor")


def use_backend(backend: Any) -> None:
    global _backend
    _backend = backend
    torch._dynamo.config.specialize_float = True  # rates and scales are constants
    torch.fx.experimental._config.use_duck_shape = False  # two sizes that are equal once need not stay so


def compiled(function: Callable) -> Callable:
    if _backend is None or torch.compiler.is_compiling():
        return function
    return _compile(function, _backend)


@cache
def _compile(function: Callable, backend: Any) -> Callable:
    return torch.compile(function, backend=backend, dynamic=True)
