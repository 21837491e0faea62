"""Importing torch and the package in less time, for the commands that a user waits for."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_quickly() -> Iterator[None]:
    """Keep the garbage collector away from what the block makes, both while it runs and for good.

    Modules last until the process ends. Yet the collector would go through their objects again and again as they are
    imported, in each later full collection, and once more at the exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
