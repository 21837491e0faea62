"""Cached decoding and beam search, against the reference and exhaustive search."""

import itertools

import pytest
import torch
from support.decoding import sampled, uncached, writer
from support.toy import inference, random_model, random_pairs

from manyheads.backends.generic import GENERIC
from manyheads.config.decode import DecodeConfig
from manyheads.data.examples import Sentences
from manyheads.data.tokenizers.base import BOS, EOS
from manyheads.decoding.beam import beam_search
from manyheads.model.inference import Decoding

pytestmark = pytest.mark.quick


def search(model, sources, limits, beam, alpha=0.6, n_best=1, form="paper"):
    return beam_search(
        writer(model, sources),
        limits,
        beam,
        DecodeConfig(length_penalty=alpha, length_penalty_form=form).penalty,
        n_best,
        GENERIC,
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm": "pre", "positions": "learned", "d_k": 3, "d_v": 5},
        {"positions": "rotary", "qk_norm": True},
        {"positions": "relative"},
        {"heads": 6, "kv_heads": 2, "positions": "relative", "experts": 4, "experts_per_token": 2},
    ],
    ids=str,
)
def test_cached_decoding_matches_uncached_as_hypotheses_fork_and_sentences_leave(options):
    model, weights = random_model(**options)
    sources = [source for source, _ in random_pairs(3)]
    decoding = Decoding(inference(model), Sentences.from_ids(sources))
    decoding.step(torch.full((3,), BOS), torch.arange(3))
    hypotheses = [(source, []) for source in sources]
    for kept, parents in [
        (None, [0, 0, 1, 1, 2, 2]),
        (None, [1, 0, 3, 3, 4, 5]),
        ([0, 2], [1, 1, 5, 4]),
        ([1], [3, 2]),
    ]:
        if kept:
            decoding.keep(torch.tensor(kept))
        tokens = [4 + 3 * row + len(parents) for row in range(len(parents))]
        hypotheses = [(hypotheses[p][0], [*hypotheses[p][1], token]) for p, token in zip(parents, tokens, strict=True)]
        expected = torch.stack([uncached(weights, model, *hypothesis)[-1] for hypothesis in hypotheses])
        torch.testing.assert_close(decoding.step(torch.tensor(tokens), torch.tensor(parents)), expected.float())


@pytest.mark.parametrize(("alpha", "form"), [(0, "paper"), (0.6, "paper"), (3, "paper"), (1, "power")])
def test_a_wide_beam_matches_exhaustive_search(alpha, form):
    model, weights = random_model(vocab_size=7, encoder_layers=1, decoder_layers=1)
    sources = [[4, 5], [6, 6, 4, 5]]
    limits = [5, 4]
    for source, limit, found in zip(sources, limits, search(model, sources, limits, 120, alpha, 6, form), strict=True):
        scored = []
        for length in range(1, limit):
            for target in map(list, itertools.product([4, 5, 6], repeat=length)):
                total = uncached(weights, model, source, target)[range(length + 1), [*target, EOS]].sum().item()
                scored.append((total / ((5 + length + 1) / 6 if form == "paper" else length + 1) ** alpha, target))
        best = sorted(scored, reverse=True)[:6]
        assert [hypothesis.ids for hypothesis in found] == [target for _, target in best]
        assert [hypothesis.score for hypothesis in found] == pytest.approx([score for score, _ in best], abs=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_beam_of_one_is_greedy(seed):
    model, weights = random_model(vocab_size=7, seed=seed, tie_embeddings=False)
    sources = [source for source, _ in random_pairs(5, vocab_size=7)]
    for source, (found,) in zip(sources, search(model, sources, [8] * 5, 1), strict=True):
        target = []
        while len(target) < 7:
            first_allowed = EOS if target else EOS + 1
            token = first_allowed + uncached(weights, model, source, target)[-1, first_allowed:].argmax().item()
            if token == EOS:
                break
            target.append(token)
        assert found.ids == target


def test_a_model_that_has_diverged_gives_no_hypothesis_and_ends():
    model, _ = random_model()
    model.embeddings["shared"].weight.data.fill_(torch.nan)
    assert search(model, [[4, 5]], [9], 4) == [[]]
    assert sampled(model, [[4, 5]], [9], 2, temperature=1) == [[]]
