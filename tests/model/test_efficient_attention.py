"""Linformer, Performer, Reformer and reversible layers, against their papers' formulas for one sentence at a time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.toy import batch_of, inference, random_model, random_pairs

from manyheads import UserError
from manyheads.backends.generic import GENERIC
from manyheads.config.checks import check_parts
from manyheads.config.loading import load_config
from manyheads.data.examples import Examples, Sentences
from manyheads.data.loader.stream import MicroBatch
from manyheads.data.tokenizers.base import BOS
from manyheads.model.batch import Tokens
from manyheads.model.inference import Decoding
from manyheads.model.reversible import ReversibleLayer

pytestmark = pytest.mark.quick


ATTENTIONS = {
    "linformer": {"name": "linformer", "rank": 5},
    "performer": {"name": "performer", "features": 10},
    "reformer": {"name": "reformer", "buckets": 4, "rounds": 3, "reach": 2},
}
LENGTHS = [3, 39, 1, 8, 2, 1, 5, 4]  # the longest has five chunks


def tokens_of(lengths, step=3):
    return Tokens.of(Sentences(np.zeros(sum(lengths), np.int32), np.array(lengths)), GENERIC, noise=(1, step))


def linformer(module, tokens, causal, q, k, v):
    e, f = module.projections[: len(q)].T.chunk(2)
    return (q @ (e @ k).T / q.shape[1] ** 0.5).softmax(1) @ (f @ v)


def performer(module, tokens, causal, q, k, v):
    w = module.directions(tokens).double()
    q, k = (
        (x @ w.T - x.square().sum(1, keepdim=True) / 2).exp() for x in (q / q.shape[1] ** 0.25, k / q.shape[1] ** 0.25)
    )
    weights = (q @ (k + 1e-6).T).tril(0 if causal else len(q))
    return weights / weights.sum(1, keepdim=True) @ v


def reformer(module, tokens, causal, q, v):
    seen = torch.zeros(len(q), len(q), dtype=torch.bool)
    for rotation in module.rotations(tokens).double().unbind(1):
        buckets = torch.cat([q @ rotation, -q @ rotation], 1).argmax(1).tolist()
        for i, bucket in enumerate(buckets):
            own = [j for j, each in enumerate(buckets) if each == bucket]
            seen[i, own[max(own.index(i) - 2, 0) : own.index(i) + (1 if causal else 3)]] = True
    scores = q @ (q / q.norm(dim=1, keepdim=True)).T / q.shape[1] ** 0.5 - 1e5 * torch.eye(len(q))
    return scores.masked_fill(~seen, -torch.inf).softmax(1) @ v


@pytest.mark.parametrize(
    ("formula", "stack"),
    [(linformer, "encoder"), *((each, stack) for each in (performer, reformer) for stack in ("encoder", "decoder"))],
)
def test_output_and_gradients_are_the_papers(formula, stack):
    module = getattr(random_model(attention=ATTENTIONS[formula.__name__])[0], stack)["1"].self_attention
    x = torch.randn(sum(LENGTHS), 12, generator=torch.Generator().manual_seed(0)).double()
    tokens = tokens_of(LENGTHS)
    matrix = (module.qv if formula is reformer else module.qkv).weight
    by_sentence = (x.requires_grad_() @ matrix.T).view(len(x), 3, -1, 4).split(LENGTHS)  # [tokens, heads, parts, size]
    heads = (
        torch.cat([formula(module, tokens, stack == "decoder", *head.unbind(1)) for head in own.unbind(1)], 1)
        for own in by_sentence
    )
    found = module(x, tokens, None)
    expected = torch.cat(list(heads)) @ module.out.weight
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), [x, *module.parameters()]) for y in (found, expected))
    )


def test_performers_error_falls_as_its_features_grow():
    q, k, v = torch.randn(3, 30, 3, 4, generator=torch.Generator().manual_seed(0)).double() * 0.4
    exact = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v))).transpose(0, 1)
    errors = []
    for features in (8, 128, 2048):
        module = random_model(attention={"name": "performer", "features": features})[0].encoder["0"].self_attention
        draws = [module.attend(q, k, v, tokens_of([30], step), None) for step in range(8)]
        errors.append(np.mean([(each - exact).norm() / exact.norm() for each in draws]))
    assert errors[0] > 2 * errors[1] > 4 * errors[2] and errors[2] < 0.1


@pytest.mark.parametrize("encoder_layers", [2, 0])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_decoding_gives_what_a_whole_pass_does_as_hypotheses_fork_and_leave(name, encoder_layers):
    options = {"positions": "rotary", "norm": "pre", "reversible": name == "reformer", "encoder_layers": encoder_layers}
    model = inference(random_model(attention=ATTENTIONS[name], **options)[0])
    given = [source for source, _ in random_pairs(3)]
    prompts = [[BOS, *ids] for ids in given]
    packed = Sentences(np.concatenate(prompts), np.array(list(map(len, prompts))))
    decoding = Decoding(model, Sentences.from_ids(given) if encoder_layers else packed)
    if encoder_layers:
        decoding.step(torch.full((3,), BOS), torch.arange(3))
    hypotheses = [(ids, []) for ids in given]
    rng = np.random.default_rng(0)
    for kept, parents in [
        (None, [0, 0, 1, 1, 2, 2]),
        (None, [1, 0, 3, 3, 4, 5]),
        ([0, 2], [1, 1, 5, 4]),
        *[(None, [1, 0, 3, 2])] * 6,
    ]:
        if kept:
            decoding.keep(torch.tensor(kept))
        new = rng.integers(4, 29, len(parents)).tolist()
        hypotheses = [(hypotheses[at][0], [*hypotheses[at][1], id_]) for at, id_ in zip(parents, new, strict=True)]
        found = decoding.step(torch.tensor(new), torch.tensor(parents))
    whole = Examples.from_ids(*zip(*hypotheses, strict=True))
    whole = whole if encoder_layers else Examples.from_targets(Sentences.from_ids([a + b for a, b in hypotheses]))
    torch.testing.assert_close(
        found, model.log_probabilities(model.batch(MicroBatch(whole)))[whole.target.lengths.cumsum() - 1]
    )
    if name == "performer":
        assert [[x.shape for x in state] for state in decoding._cache._states.values()] == [[(4, 3, 5, 10)]] * 2
        assert not any(decoding._cache._stored.values())


@pytest.mark.parametrize(
    "options",
    [{"attention": ATTENTIONS["reformer"], "layer_drop": 0.3}, {"positions": "relative", "experts": 3}],
    ids=str,
)
def test_reversible_layers_have_plain_backpropagations_gradients_and_save_nothing(options, monkeypatch):
    def plain(layer, x, tokens, sdpa, *source):
        one, other = (x, x) if layer.spec.number == 0 else x.chunk(2, 1)
        tokens = type(tokens)(**vars(tokens) | {"aux_losses": []})
        for kind in () if layer.is_dropped(tokens) else layer.kinds:
            one, other = other, one + layer.term(kind, other, tokens, sdpa, source)
        return layer.with_aux_losses(
            (one + other) / 2 if layer.spec.is_last else torch.cat([one, other], 1), tokens, tokens.aux_losses
        )

    def gradients(depth):
        model = random_model(norm="pre", reversible=True, encoder_layers=depth, decoder_layers=depth, **options)[0]
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            loss = model(batch_of(random_pairs(5), noise=(1, 2)))
        return sum(saved), (loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))

    (shallow, _) = gradients(2)
    (deep, found) = gradients(5)
    assert deep < 1.05 * shallow
    monkeypatch.setattr(ReversibleLayer, "forward", plain)
    saved, expected = gradients(5)
    torch.testing.assert_close(found, expected)
    assert saved > 5 * deep


def test_layer_drop_skips_each_layer_in_its_share_of_steps_and_never_outside_training():
    model = random_model(layer_drop=0.25, dropout=0)[0]
    dropped = np.array([[layer.is_dropped(tokens_of([1], step)) for layer in model.blocks()] for step in range(500)])
    assert abs(dropped.mean(0) - 0.25).max() < 0.06 and 0.03 < dropped[:, :2].all(1).mean() < 0.1
    step = int(np.flatnonzero((dropped == [False, True, False, False]).all(1))[0])
    loss = model(batch_of(random_pairs(3), noise=(1, step)))
    whole = model(batch_of(random_pairs(3)))
    model.stages[0] = model.stages[0]._replace(encoder=model.stages[0].encoder[:1])
    assert loss == model(batch_of(random_pairs(3))) != whole


@pytest.mark.parametrize("name", ATTENTIONS)
def test_what_needs_every_score_is_refused(name):
    with pytest.raises(UserError, match=r"takes no model\.positions=relative"):
        check_parts(load_config("base", [f"model.attention={name}", "model.positions=relative"]))
