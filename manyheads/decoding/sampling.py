"""Sampling with a temperature, top-k and top-p."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manyheads.config.decode import DecodeConfig
from manyheads.data.tokenizers.base import BOS, EOS
from manyheads.decoding.beam import Hypothesis, Stepper, forbid


def sample(
    model: Stepper,
    limits: Sequence[int],
    lines: Sequence[int],
    count: int,
    decode: DecodeConfig,
    device: torch.device,
    may_be_empty: bool = False,
    given: int = 0,
) -> list[list[Hypothesis]]:
    """`count` samples of each sentence, best first. Each depends on the seed and its line, and not on the batch.

    The length penalty also counts `given` tokens, which came before the first step.
    """
    steps = max(limits)
    draws = [[np.random.default_rng([decode.seed, line, n]).random(steps) for n in range(count)] for line in lines]
    uniform = torch.from_numpy(np.array(draws)).to(device)  # [sentences, samples, steps]
    history = torch.full((len(limits), count, steps + 1), BOS, device=device)
    totals = torch.zeros(len(limits), count, device=device)
    is_open = torch.ones(len(limits), count, dtype=torch.bool, device=device)
    active = torch.arange(len(limits), device=device)
    parents = active.repeat_interleave(count)
    for length in range(1, steps + 1):
        log_probs = model.step(history[active, :, length - 1].flatten(), parents).unflatten(0, (-1, count))
        at_limit = [row for row, sentence in enumerate(active.tolist()) if length >= limits[sentence]]
        forbid(log_probs, length > 1 or may_be_empty, at_limit)
        tokens = _draw(log_probs, uniform[active, :, length - 1], decode).where(is_open[active], EOS)
        totals[active] += log_probs.gather(2, tokens[..., None])[..., 0].where(is_open[active], 0)
        history[active, :, length], is_open[active] = tokens, tokens != EOS
        kept = is_open[active].any(1).nonzero()[:, 0]
        if not len(kept):
            break
        if len(kept) < len(active):
            model.keep(kept)
        active, parents = active[kept], (kept[:, None] * count + torch.arange(count, device=device)).flatten()

    def hypothesis(ids: list[int], total: float) -> Hypothesis:
        return Hypothesis(ids[1 : ids.index(EOS)], total / decode.penalty(given + ids.index(EOS)))

    return [
        sorted((hypothesis(*found) for found in zip(*rows, strict=True) if found[1] > -np.inf), key=lambda h: -h.score)
        for rows in zip(history.tolist(), totals.tolist(), strict=True)
    ]


def _draw(log_probs: Tensor, uniform: Tensor, decode: DecodeConfig) -> Tensor:
    """[..., vocabulary] and [...] -> [...]: the token at which the cumulative probability passes `uniform`."""
    ids = torch.arange(log_probs.shape[-1], device=log_probs.device).expand_as(log_probs)
    if decode.top_k or decode.top_p:
        log_probs, ids = log_probs.topk(min(decode.top_k or log_probs.shape[-1], log_probs.shape[-1]))
    probabilities = (log_probs.double() / (decode.temperature or 1)).softmax(-1).nan_to_num_()
    if decode.top_p:
        probabilities[probabilities.cumsum(-1) - probabilities >= decode.top_p] = 0
    cumulative = probabilities.cumsum_(-1)
    place = torch.searchsorted(cumulative, uniform[..., None] * cumulative[..., -1:], right=True)
    return ids.gather(-1, place.clamp(max=ids.shape[-1] - 1))[..., 0]
