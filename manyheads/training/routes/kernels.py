"""Trials of single kernels, on random tensors of the model's shapes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.config.model import ModelConfig
from manyheads.model.attention.sparse import Pattern
from manyheads.training.routes.trial import Trial, difference, pass_tokens, random_lengths, random_values
from manyheads.training.trainer import Trainer

_TOLERANCE = 0.03  # bf16 rounds each value by up to 0.4%, and a kernel does so a few times
_PROOF_TOKENS = 300  # enough for several tiles
_MOST_EXPERTS = 8
_MOST_CLASSES = 8192

RunRoute = Callable[[], dict[str, Tensor]]  # it returns the results by name


class KernelTrial(Trial):
    """A trial of one kernel's routes. A subclass says in `prepare` how to run it."""

    def __init__(self, trainer: Trainer, routes: Sequence[str]) -> None:
        super().__init__(trainer)
        self.routes = routes

    def prepare(self, tokens: int, is_proof: bool) -> RunRoute:
        """Make inputs for about this many tokens, and return what runs the present route on them.

        For a proof, the inputs include the rare cases that a kernel may get wrong.
        """
        raise NotImplementedError

    def fault(self, route: str) -> str | None:
        self.take(self.routes[-1])
        expected = self.prepare(_PROOF_TOKENS, is_proof=True)()
        self.take(route)
        return difference(self.prepare(_PROOF_TOKENS, is_proof=True)(), expected, _TOLERANCE)

    def seconds(self, route: str) -> float:
        self.take(route)
        return self.backend.kernel_seconds_of(self.prepare(pass_tokens(self.trainer), is_proof=False))


def _kinds_of_attention(model: ModelConfig) -> dict[str, tuple[int, int, bool, Pattern | None]]:
    """Return each kind of attention in the model, by a name for the log.

    A kind is its queries' side and its keys' side (0 is the source), whether it is causal, and its sparse pattern.
    """
    kinds: dict[str, tuple[int, int, bool, Pattern | None]] = {}
    for layer in model.layers:
        side = 1 if layer.stack == "decoder" else 0
        name = f"the {layer.stack}'s attention" + (f" within {layer.window} tokens" if layer.window else "")
        kinds[name] = (side, side, layer.stack == "decoder", Pattern.of(model, layer.window))
    if model.encoder_layers and model.decoder_layers:
        kinds["cross-attention"] = (1, 0, False, None)
    return kinds


class AttentionTrial(KernelTrial):
    """The trial of the attention kernels, forward and backward, on each kind of attention that the model has."""

    name = "attention"
    is_plain_a_last_resort = True  # it rules out graphs, and its masks grow as the square of a sentence's length

    def prepare(self, tokens: int, is_proof: bool) -> RunRoute:
        trainer = self.trainer
        model = self.trainer.config.model
        lengths = random_lengths(trainer, tokens, seed=0)
        if is_proof:  # the shortest sentence, the longest, and the empty ones that end a static batch
            longest = min(trainer.longest, _PROOF_TOKENS)
            lengths = np.concatenate([lengths.clip(max=longest), [[1, longest], [longest, 1], [0, 0], [0, 0]]])
        between = trainer.attention.plan(lengths)
        kinds = _kinds_of_attention(model)
        heads = model.heads // trainer.grid.tensor.size // trainer.grid.context.size
        shape = (heads, 4, model.key_size)  # queries, keys, values and a gradient
        sides = [random_values(trainer, count, *shape, seed=side) for side, count in enumerate(lengths.sum(axis=0))]
        backends = {kind: between(*sides_and_order) for kind, sides_and_order in kinds.items()}

        def work() -> dict[str, Tensor]:
            results = {}
            for kind, (query, key, *_) in kinds.items():
                parts = {"queries": sides[query][:, :, 0], "keys": sides[key][:, :, 1], "values": sides[key][:, :, 2]}
                inputs = [part.detach().requires_grad_() for part in parts.values()]
                output = backends[kind](inputs[0], inputs[1], inputs[2])
                gradients = torch.autograd.grad(output, inputs, sides[query][:, :, 3])
                results[f"the output of {kind}"] = output.detach()
                for part, gradient in zip(parts, gradients, strict=True):
                    results[f"the gradient of the {part} of {kind}"] = gradient
            return results

        return work


class ExpertProductsTrial(KernelTrial):
    """The trial of the grouped matrix products of a layer's experts, forward and backward."""

    name = "expert_products"

    def prepare(self, tokens: int, is_proof: bool) -> RunRoute:
        trainer = self.trainer
        model = self.trainer.config.model
        held = model.experts // trainer.grid.experts.size
        experts = 3 if is_proof else min(held, _MOST_EXPERTS)
        rows = max(tokens * model.experts_per_token // trainer.grid.tensor.size // held, 1)
        counts = np.array([tokens - 1, 0, 1]) if is_proof else np.full(experts, rows)
        counts_on_device = to_device(counts, trainer.grid.device)
        x = random_values(trainer, counts.sum(), model.d_model, seed=0)
        grad = random_values(trainer, counts.sum(), model.d_model, seed=1)
        matrix = random_values(trainer, model.d_ff, model.d_model, seed=2, scale=model.d_model**-0.5)
        weight = torch.stack([matrix.roll(expert, 0) for expert in range(experts)])

        def work() -> dict[str, Tensor]:
            inputs, up, down = (tensor.detach().requires_grad_() for tensor in (x, weight, weight))
            sizes = self.backend.group_sizes(counts_on_device, inputs)
            hidden = self.backend.grouped_linear(inputs, up, None, sizes)
            output = self.backend.grouped_linear(hidden, down.mT, None, sizes)  # a layer has a matrix of each layout
            gradients = torch.autograd.grad(output, (inputs, up, down), grad)
            names = ("the input's gradient", "the first matrix's gradient", "the second matrix's gradient")
            return {"the output": output.detach(), **dict(zip(names, gradients, strict=True))}

        return work

    def seconds(self, route: str) -> float:
        """Time the route with the host's time included, since a layer with experts is never replayed."""
        self.take(route)
        return self.backend.seconds_of(self.prepare(pass_tokens(self.trainer), is_proof=False))


class LossProductsTrial(KernelTrial):
    """The trial of the product that adds to the output matrix's gradient."""

    name = "loss_products"

    def prepare(self, tokens: int, is_proof: bool) -> RunRoute:
        trainer = self.trainer
        classes = min(-(-trainer.manifest.vocab_size // 8) * 8, _MOST_CLASSES)
        tokens = min(tokens, self.backend.loss_chunk_logits // trainer.manifest.vocab_size + 1)
        grad_logits = random_values(trainer, tokens, classes, seed=0)
        states = random_values(trainer, tokens, trainer.config.model.d_model, seed=1)

        def work() -> dict[str, Tensor]:
            total = states.new_full((classes, states.shape[1]), tokens**0.5, dtype=torch.float32)
            self.backend.add_outer_products_(total, grad_logits, states)
            return {"the output matrix's gradient": total}

        return work


KERNEL_TRIALS = {trial.name: trial for trial in (AttentionTrial, ExpertProductsTrial, LossProductsTrial)}
