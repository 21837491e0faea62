"""Sampling with a temperature, top-k and top-p.

A token is drawn as the one whose log-probability is largest once Gumbel noise is added. Another layout or batch rounds
the log-probabilities differently, and that tips such a draw far less often than one from cumulative sums.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.backends.noise import mix, noise_key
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
    """Return `count` samples of each sentence, best first.

    Each depends on the seed and its number in `lines`, and not on the batch. `limits` count the end-of-sentence token.
    The length penalty also counts `given` tokens, which came before the first step.
    """
    steps = max(limits)
    keys = torch.tensor([[noise_key(decode.seed, line, n) for n in range(count)] for line in lines], device=device)
    history = torch.full((len(limits), count, steps + 1), BOS, device=device)
    totals = torch.zeros(len(limits), count, device=device)
    is_open = torch.ones(len(limits), count, dtype=torch.bool, device=device)
    active = torch.arange(len(limits), device=device)
    parents = active.repeat_interleave(count)
    for length in range(1, steps + 1):
        log_probs = model.step(history[active, :, length - 1].flatten(), parents).unflatten(0, (-1, count))
        at_limit = [row for row, sentence in enumerate(active.tolist()) if length >= limits[sentence]]
        forbid(log_probs, length > 1 or may_be_empty, at_limit)
        step_keys = mix(mix(keys[active] + length) + (keys[active] >> 32))
        tokens = _draw(log_probs, step_keys[..., None], decode).where(is_open[active], EOS)
        totals[active] += log_probs.gather(2, tokens[..., None])[..., 0].where(is_open[active], 0)
        history[active, :, length] = tokens
        is_open[active] = tokens != EOS
        kept = is_open[active].any(1).nonzero()[:, 0]
        if not len(kept):
            break
        if len(kept) < len(active):
            model.keep(kept)
        active = active[kept]
        parents = (kept[:, None] * count + torch.arange(count, device=device)).flatten()

    def hypothesis(ids: list[int], total: float) -> Hypothesis:
        end = ids.index(EOS)
        return Hypothesis(ids[1:end], total / decode.penalty(given + end))

    results = []
    for histories, sums in zip(history.tolist(), totals.tolist(), strict=True):
        samples = [hypothesis(ids, total) for ids, total in zip(histories, sums, strict=True) if total > -math.inf]
        results.append(sorted(samples, key=lambda drawn: -drawn.score))
    return results


def _draw(log_probs: Tensor, keys: Tensor, decode: DecodeConfig) -> Tensor:
    """Draw a token from each row of `log_probs` [..., vocabulary], after the temperature, top-k and top-p.

    The noise follows from `keys` [..., 1].
    """
    if decode.temperature not in (None, 1):
        log_probs = (log_probs - log_probs.amax(-1, keepdim=True)) / decode.temperature
    if not (decode.top_k or decode.top_p):
        return _draw_from_all(log_probs.softmax(-1), keys)
    log_probs, ids = log_probs.topk(min(decode.top_k or log_probs.shape[-1], log_probs.shape[-1]))
    probabilities = log_probs.double().softmax(-1)
    if decode.top_p:
        probabilities[probabilities.cumsum(-1) - probabilities >= decode.top_p] = 0
    return ids.gather(-1, _winner(probabilities, ids, keys))[..., 0]


def _draw_from_all(probabilities: Tensor, keys: Tensor) -> Tensor:
    """Draw a run of neighbouring tokens, and then one of those. That takes far less noise than one for each token."""
    size = probabilities.shape[-1]
    width = math.isqrt(size - 1) + 1
    runs = F.pad(probabilities, (0, width**2 - size)).unflatten(-1, (width, width))
    numbers = torch.arange(width, device=keys.device)
    run = _winner(runs.sum(-1), numbers, keys)
    in_run = runs.gather(-2, run[..., None].expand(*run.shape, width))[..., 0, :]
    return (run * width + _winner(in_run, width + numbers, keys))[..., 0].clamp(max=size - 1)


def _winner(probabilities: Tensor, names: Tensor, keys: Tensor) -> Tensor:
    """Return the place of one draw from each row, as [..., 1]. Each one's noise follows from its name and the key."""
    uniform = (mix(keys ^ mix(names + 1)).double() + 0.5) / 2**32
    return (probabilities.nan_to_num() / -uniform.log()).argmax(-1, keepdim=True)
