"""The interface of a trial, and what trials share: synthetic batches, and the comparison of results."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from manyheads.data.examples import Examples
from manyheads.data.tokenizers.base import EOS
from manyheads.training.trainer import Trainer

# A result that is under this share of the largest may be all rounding, as the gradient of a key's bias is.
_NEGLIGIBLE = 1e-2


class Trial:
    """One piece of work, and the routes that can do it. Every rank calls each method, in the same order."""

    name: str
    routes: Sequence[str]  # the likely fastest first, and the plain one last
    is_plain_a_last_resort = False  # if so it is never timed, and is taken only if no other route is right

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.backend = trainer.grid.backend

    def before_going_on(self, route: str, error: Exception) -> None:
        """Act on an error that the route has raised on this rank, which will next wait for the others' outcomes."""

    def take(self, route: str) -> None:
        """Have the work go this way from now on."""
        self.backend.routes[self.name] = route

    def fault(self, route: str) -> str | None:
        """Run the route and the plain one, and say how they differ, if that is by more than rounding."""
        raise NotImplementedError

    def seconds(self, route: str) -> float:
        """Time the route on as much work as a pass of this run has."""
        raise NotImplementedError


def difference(actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> str | None:
    """Return a phrase on the first result that is wrong, or None if all are right.

    A result is wrong if its error, as a share of its norm, is over the tolerance or is not a number.
    """
    if actual.keys() != expected.keys():
        return f"only one of it and the plain route gives {min(actual.keys() ^ expected.keys())}"
    norms = {name: values.float().norm().item() for name, values in expected.items()}
    floor = max(_NEGLIGIBLE * max(norms.values(), default=0), torch.finfo(torch.float32).tiny)
    for name, values in expected.items():
        error = (actual[name].float() - values.float()).norm().item() / max(norms[name], floor)
        if not error <= tolerance:
            return f"{name} differs from the plain route's by {error:.1%}, and rounding explains {tolerance:.1%}"
    return None


def random_values(trainer: Trainer, *shape: int, seed: int, scale: float = 1.0) -> Tensor:
    """Return normal values on the device, in the working type, and the same on every rank."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator).mul_(scale)
    return values.to(trainer.grid.device, trainer.attention.dtype)


def pass_tokens(trainer: Trainer) -> int:
    """Return the tokens on the longer side of one of this run's passes, before any copies."""
    train = trainer.config.train
    share = -(-train.batch_tokens // trainer.grid.data.size)
    return share // -(-share // train.micro_batch_tokens)


def random_lengths(trainer: Trainer, tokens: int, seed: int) -> np.ndarray:
    """Return lengths [sentences, 2] that vary around the corpus's means, with about this many tokens on a side."""
    manifest = trainer.manifest
    means = np.array([manifest.source_tokens, manifest.target_tokens]) / manifest.examples
    sentences = max(int(tokens / manifest.mean_length), 1)
    lengths = means * np.random.default_rng(seed).uniform(0.5, 1.5, (sentences, 2))
    return lengths.round().astype(np.int64).clip(2, trainer.longest)


def random_examples(trainer: Trainer, lengths: np.ndarray, seed: int) -> Examples:
    """Return examples of these lengths for this model, of random tokens."""
    examples = trainer.dummy_examples(lengths.tolist())
    generator = np.random.default_rng(seed)
    for name in ("source",) if examples.has_spans else ("source", "target"):
        side = getattr(examples, name)
        ids = generator.integers(EOS + 1, trainer.manifest.vocab_size, len(side.tokens), np.int32)
        examples = replace(examples, **{name: replace(side, tokens=np.where(side.tokens == EOS, side.tokens, ids))})
    return examples
