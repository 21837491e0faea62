"""Decoder-only and encoder-only models, and sparse attention in every family, against the dense reference."""

import numpy as np
import pytest
import torch
from support import reference
from support.toy import random_model, random_pairs, smoothed
from torch.utils.flop_counter import FlopCounterMode

from manyheads.backends.generic import GENERIC
from manyheads.data.examples import Examples, Sentences
from manyheads.data.loader.stream import MicroBatch
from manyheads.data.tokenizers.base import BOS
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.attention.sparse import Pattern, SparseAttention
from manyheads.model.batch import Batch
from manyheads.model.description import describe
from manyheads.model.inference import Decoding, Inference
from manyheads.parallel.grid import Grid

pytestmark = pytest.mark.quick


FAMILIES = {
    "encoder-decoder": {},
    "parser": {"labels": 29},
    "decoder": {"encoder_layers": 0},
    "masked": {"decoder_layers": 0},
    "labeller": {"decoder_layers": 0, "labels": 5},
}
PATTERNS = {
    "dense": {},
    "window": {"window": 3, "block_size": 4},
    "longformer": {"window": 2, "global_tokens": 5, "block_size": 4},
    "bigbird": {"window": 1, "global_tokens": 1, "random_blocks": 2, "block_size": 3},
}
STYLES = {"paper": {}, "relative": {"positions": "relative", "norm": "pre"}}


def pairwise_cases(families, patterns, styles):
    """Each family with each pattern. The styles alternate, so that each of those meets them all too."""
    return [
        (family, pattern, list(styles)[(row + column) % len(styles)])
        for row, family in enumerate(families)
        for column, pattern in enumerate(patterns)
    ]


def attention_for(model):
    return AttentionBuilder.best(model.config, GENERIC, torch.float64)


def examples_for(config, pairs):
    """The pairs as the reference takes them, and as the model does."""
    if not config.decoder_layers:
        pairs = [
            (
                source,
                [
                    (label % 5, start, min(start + 3, len(source) + 1))
                    for start, label in enumerate(target[: len(source)])
                ],
            )
            for source, target in pairs
        ]
        return pairs, Examples.from_labelled(pairs)
    examples = Examples.from_ids(*zip(*pairs, strict=True))
    return pairs, examples if config.encoder_layers else Examples.from_targets(examples.target)


def dense_mask(config):
    """From the definitions in the manual. Only the choice of random blocks is taken from the code."""

    def may_see(length, causal):
        size = config.block_size
        mask = torch.zeros(length, length, dtype=torch.bool)
        for query in range(length):
            mask[query, max(query - config.window, 0) : query + config.window + 1] = True
            for (block,) in Pattern.of(config, config.window)._drawn(
                np.array([query // size]), None if causal else length
            ):
                mask[query, block * size : (block + 1) * size] = True
        mask[: config.global_tokens] = mask[:, : config.global_tokens] = True
        return mask

    return may_see if config.window else None


@pytest.mark.parametrize(("family", "pattern", "style"), pairwise_cases(FAMILIES, PATTERNS, STYLES))
def test_loss_and_gradients_are_those_of_dense_attention_under_the_same_mask(family, pattern, style):
    model, weights = random_model(**FAMILIES[family] | PATTERNS[pattern] | STYLES[style])
    pairs, examples = examples_for(model.config, [*random_pairs(3, longest=30), ([4], [5]), ([6] * 33, [7] * 29)])
    batch = Batch.of(MicroBatch(examples), attention_for(model), loss=smoothed(0.1))
    (sdpa,) = (batch.encoder_sdpa or batch.decoder_sdpa).values()
    assert isinstance(sdpa, SparseAttention) == (pattern != "dense")
    found = model(batch)
    expected = reference.summed_loss(weights, model.config, pairs, 0.1, may_see=dense_mask(model.config))
    torch.testing.assert_close(found, expected)
    (found + expected).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad[: len(weights[name])], weights[name].grad, msg=name)
    assert describe(model.config, 29).parameter_count() == sum(values.numel() for values in weights.values())


@pytest.mark.parametrize("positions", ["rotary", "relative"])
@pytest.mark.parametrize("family", ["encoder-decoder", "decoder"])
def test_rows_that_are_whole_sentences_need_no_mask(family, positions):
    model, weights = random_model(**FAMILIES[family], positions=positions)
    pairs, examples = examples_for(model.config, [(list(range(n, n + 7)), list(range(n, n + 15))) for n in (4, 9)])
    batch = Batch.of(MicroBatch(examples), attention_for(model))
    assert batch.decoder_sdpa[None].mask is None
    torch.testing.assert_close(model(batch), reference.summed_loss(weights, model.config, pairs, 0))


def test_random_blocks_differ_by_block_and_a_causal_one_is_never_ahead():
    pattern = Pattern(1, 0, 3, 4)
    blocks = np.arange(1, 200)
    anywhere, before = (np.array(list(pattern._drawn(blocks, length))) for length in (800, None))
    assert (before < blocks).all()
    assert len(np.unique(anywhere)) > 170
    assert 0.4 < (anywhere > blocks).mean() < 0.6


@pytest.mark.parametrize("pattern", ["window", "longformer", "bigbird"])
@pytest.mark.parametrize("causal", [False, True])
def test_the_scores_that_are_computed_grow_as_the_length_does(pattern, causal):
    def scores(*lengths):
        settings = {"global_tokens": 0, "random_blocks": 0} | PATTERNS[pattern]
        attention = SparseAttention.of(Pattern(**settings), np.array(lengths), causal, GENERIC, torch.float32)
        return sum(tiles.mask.numel() for tiles in attention.tiles)

    assert scores(2048) == pytest.approx(4 * scores(512), rel=0.02)  # but for the ends
    assert scores(2048, *[6] * 50) <= 1.1 * (scores(2048) + 50 * scores(6))


@pytest.mark.parametrize("family", ["decoder", "labeller"])
def test_the_planners_flops_are_torchs(family):
    model, _ = random_model(vocab_size=32, **FAMILIES[family] | ({"labels": 8} if family == "labeller" else {}))
    _, examples = examples_for(model.config, [([4] * 15, [4] * 15)])
    with (
        torch.no_grad(),
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        model(Batch.of(MicroBatch(examples), attention_for(model)))
    assert counter.get_total_flops() == sum(describe(model.config, 32).flops(*examples.lengths[0]))


@pytest.mark.parametrize("family", ["encoder-decoder", "decoder"])
@pytest.mark.parametrize(
    ("pattern", "positions"),
    [("dense", "rotary"), ("window", "learned"), ("longformer", "rotary"), ("bigbird", "relative")],
)
def test_a_long_search_with_a_cache_matches_uncached(family, pattern, positions):
    """Long enough for the cache to drop dead entries twice. A decoder alone begins with prompts of unequal length."""
    model, weights = random_model(**FAMILIES[family] | PATTERNS[pattern], positions=positions)
    rng = np.random.default_rng(0)
    texts = [[4, 9, 5, 6, 7, 8, 9, 10, 11], [], [12, 5, 20]]
    if family == "decoder":
        given = Sentences(np.array([id_ for ids in texts for id_ in (BOS, *ids)]), np.array([10, 1, 4]))
        decoding = Decoding(Inference(model, Grid(), attention_for(model)), given)
        hypotheses = [([], ids) for ids in texts]
    else:
        decoding = Decoding(Inference(model, Grid(), attention_for(model)), Sentences.from_ids(texts))
        decoding.step(torch.full((3,), BOS), torch.arange(3))
        hypotheses = [(ids, []) for ids in texts]
    sentences = [0, 1, 2]
    width = 1
    for step in range(22):
        if step == 12:
            decoding.keep(torch.tensor(sentences := [0, 2]))
        parents = [int(width * row + rng.integers(width)) for row in sentences for _ in range(3)]
        tokens = rng.integers(4, 29, len(parents)).tolist()
        sentences = range(len(sentences))
        width = 3
        hypotheses = [(hypotheses[p][0], [*hypotheses[p][1], token]) for p, token in zip(parents, tokens, strict=True)]
        found = decoding.step(torch.tensor(tokens), torch.tensor(parents))
        for row in range(len(parents)) if step % 7 == 0 else ():
            logits = reference.logits(weights, model.config, *hypotheses[row], may_see=dense_mask(model.config))
            torch.testing.assert_close(found[row], logits[-1].log_softmax(-1).detach().float())
