"""Batched beam search with a length penalty."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from manyheads.backends.generic import Backend
from manyheads.data.tokenizers.base import BOS, EOS


class Hypothesis(NamedTuple):
    """One finished output of a search, with its score."""

    ids: list[int]  # without the end-of-sentence token
    score: float  # log-probability over the length penalty


class Stepper(Protocol):
    """What the search needs of a model: see `Writer`."""

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Extend hypothesis `parents[i]` by `tokens[i]`, and return log-probabilities [hypotheses, vocabulary]."""

    def keep(self, sentences: Tensor) -> None:
        """Go on with only the sentences at these indices."""


def beam_search(
    model: Stepper,
    limits: Sequence[int],
    beam: int,
    penalty: Callable[[int], float],
    n_best: int,
    backend: Backend,
    may_be_empty: bool = False,
    early_stopping: bool | str = "never",
) -> list[list[Hypothesis]]:
    """Return each sentence's `n_best` hypotheses, best first. Lengths and `limits` count the end-of-sentence token.

    A hypothesis ends when its end token is among a step's `beam` best candidates. A sentence is done when no
    open hypothesis can still reach its n best. A beam of one is greedy decoding.

    As in transformers, with `early_stopping` a sentence is done once a beam of hypotheses has ended: at once if it is
    true, and if it is false when no open hypothesis is better than they are at its present length.
    """

    def goes_on(sentence: int, best_open: float) -> bool:
        if beam == 1 or early_stopping is True:
            return best_open > -torch.inf and len(finished[sentence]) < beam
        if early_stopping == "never":
            return best_open / penalty(limits[sentence]) > _score_to_beat(finished[sentence], n_best)
        return best_open / penalty(length) > _score_to_beat(finished[sentence], beam)

    device = backend.device
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    active = list(range(len(limits)))
    scores = torch.zeros(len(limits), 1, device=device)  # [active sentences, open hypotheses]
    history = torch.full((len(limits), 1), BOS, device=device)  # [hypotheses, length]
    parents = torch.arange(len(limits), device=device)
    while True:
        length = history.shape[1]
        width = scores.shape[1]
        log_probs = model.step(history[:, -1], parents).unflatten(0, scores.shape)
        at_limit = [row for row, sentence in enumerate(active) if length >= limits[sentence]]
        forbid(log_probs, length > 1 or may_be_empty, at_limit)

        # Each hypothesis ends in one way only, so twice the beam holds a beam of candidates that go on.
        likeliest = backend.top_k(log_probs.flatten(0, 1), min(beam + 1, log_probs.shape[2]))
        best, tokens = (part.unflatten(0, scores.shape) for part in likeliest)
        totals, chosen = (scores[:, :, None] + best).flatten(1).topk(min(2 * beam, best[0].numel()))
        tokens = tokens.flatten(1).gather(1, chosen)
        origins = chosen // best.shape[2] + width * torch.arange(len(active), device=device)[:, None]

        ends = ((tokens == EOS) & (totals > -torch.inf))[:, :beam].nonzero(as_tuple=True)
        ended_rows = ends[0].tolist()
        ended_ids = history[origins[ends], 1:].tolist()
        for row, ids, total in zip(ended_rows, ended_ids, totals[ends].tolist(), strict=True):
            finished[active[row]].append(Hypothesis(ids, total / penalty(length)))
            finished[active[row]].sort(key=lambda hypothesis: -hypothesis.score)

        scores, going_on = totals.masked_fill(tokens == EOS, -torch.inf).topk(min(beam, totals.shape[1]))
        rows = [row for row, score in enumerate(scores[:, 0].tolist()) if goes_on(active[row], score)]
        if not rows:
            return [hypotheses[:n_best] for hypotheses in finished]
        kept = torch.tensor(rows, device=device)
        if len(rows) < len(active):
            model.keep(kept)
        active = [active[row] for row in rows]
        scores = scores[kept]
        parents = origins.gather(1, going_on)[kept].flatten()
        history = torch.cat([history[parents], tokens.gather(1, going_on)[kept].reshape(-1, 1)], dim=1)


def forbid(log_probs: Tensor, may_end: bool, at_limit: list[int]) -> None:
    """Rule tokens out of `log_probs` [sentences, hypotheses, vocabulary] in place, by giving them minus infinity.

    Those are any that is NaN; the end token, unless `may_end`; and all but the end token for the sentences `at_limit`.
    """
    log_probs.nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
    if not may_end:
        log_probs[:, :, EOS] = -torch.inf
    if at_limit:
        log_probs[at_limit, :, :EOS] = -torch.inf
        log_probs[at_limit, :, EOS + 1 :] = -torch.inf


def _score_to_beat(finished: list[Hypothesis], n_best: int) -> float:
    """Return the score that a hypothesis must pass to be among the `n_best` of these, which are sorted."""
    return finished[n_best - 1].score if len(finished) >= n_best else -torch.inf
