"""The CPU's backends against the generic one in fp64."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import reference
from support.toy import LARGE_OPTIONS, batch_of, random_model, random_pairs, smoothed

from manyheads.backends.cpu import library, matrices
from manyheads.backends.cpu.eager import CpuBackend
from manyheads.backends.cpu.fused import FusedCpuBackend
from manyheads.backends.generic import GENERIC, Offsets
from manyheads.backends.noise import NoiseSite
from manyheads.model.attention.sdpa import AttentionBuilder, PackedAttention
from manyheads.parallel.buckets import Bucket, Reducer
from manyheads.parallel.group import ALONE
from manyheads.parallel.parameters import materialize
from manyheads.parallel.tensor import VocabParallelEmbedding, log_probabilities

pytestmark = pytest.mark.quick


build_kernels = library.load_library.__wrapped__  # with no memory of an earlier build
FUSED = FusedCpuBackend()
DECODING = FUSED.for_decoding()
TYPES = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 5e-3)], ids=["fp32", "bf16"]
)


@pytest.fixture(params=["-march=native", "-march=x86-64-v2"], ids=["this CPU", "narrow vectors"], scope="module")
def built(request):
    """Built for this CPU, and for one without the instructions that have code of their own.

    Both builds stay in the user's cache, whose key holds the flags and the sources.
    """
    if "x86" in request.param and os.uname().machine != "x86_64":
        pytest.skip("the flag is for x86")
    with pytest.MonkeyPatch.context() as patch:
        if request.param not in library._FLAGS:
            patch.setattr(library, "_FLAGS", [*library._FLAGS, request.param])
        return build_kernels() or pytest.fail("these tests need g++")


@pytest.fixture
def kernels(built, monkeypatch):
    monkeypatch.setattr(library, "load_library", lambda: built)
    monkeypatch.setattr(library, "_function", library._function.__wrapped__)


def assert_same_function(ours, theirs, shapes, dtype, tolerance):
    """Its value, and its gradient in each input, against fp64 on the same rounded inputs."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found = ours(*inputs)
    expected = theirs(*exact)
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    grad = torch.randn(found.shape).to(dtype)
    grads = torch.autograd.grad(found, inputs, grad), torch.autograd.grad(expected, exact, grad.double())
    for one, other in [(found, expected), *zip(*grads, strict=True)]:
        assert (one - other).norm() <= tolerance * other.norm()


@TYPES
@pytest.mark.parametrize(("d_k", "d_v"), [(32, 32), (5, 39)])
@pytest.mark.parametrize("reach", [(-1, -1), (-1, 0), (2, 2), (3, 0), "cross"], ids=str)
def test_attention_over_packed_sentences(kernels, dtype, tolerance, d_k, d_v, reach):
    asking = [1, 16, 7, 33, 2, 70]
    seen, (back, ahead) = ([9, 1, 40, 17, 16, 3], (-1, -1)) if reach == "cross" else (asking, reach)
    starts = [torch.tensor(np.cumsum([0, *side]), dtype=torch.int32) for side in (asking, seen)]

    def ours(queries, fused):
        return FUSED.attend(
            queries, *fused.split([d_k, d_v], -1), Offsets(*starts, max(asking), max(seen), (back, ahead))
        )

    def by_sentence(queries, fused):
        outputs = []
        for q, both in zip(queries.transpose(0, 1).split(asking, 1), fused.transpose(0, 1).split(seen, 1), strict=True):
            apart = torch.arange(both.shape[1]) - torch.arange(q.shape[1])[:, None]
            mask = ((apart >= -back) | (back < 0)) & ((apart <= ahead) | (ahead < 0))
            outputs.append(F.scaled_dot_product_attention(q, *both.split([d_k, d_v], -1), mask))
        return torch.cat(outputs, 1).transpose(0, 1)

    assert_same_function(ours, by_sentence, [(sum(asking), 3, d_k), (sum(seen), 3, d_k + d_v)], dtype, tolerance)


@TYPES
@pytest.mark.parametrize("mask_shape", [(5, 1, 1, 21), (5, 3, 18, 21)])
def test_attention_in_rows(kernels, dtype, tolerance, mask_shape):
    torch.manual_seed(0)
    given = [torch.randn(5, count, 3, size).to(dtype).transpose(1, 2) for count, size in ((18, 20), (21, 20), (21, 7))]
    mask = torch.randn(mask_shape).to(dtype).masked_fill(torch.rand(mask_shape) < 0.4, -torch.inf)
    expected = GENERIC.attend_in_rows(*(x.double() for x in (*given, mask)))
    assert (FUSED.attend_in_rows(*given, mask) - expected).norm() < tolerance * expected.norm()


@TYPES
@pytest.mark.parametrize("width", [6, 64, 70])
def test_norms_gates_rotations_and_masks(kernels, dtype, tolerance, width):
    angles = torch.randn(301, width)
    noise = FUSED.noise(1, 2, 3, 301)
    cases = [
        (lambda backend: backend.layer_norm, [(301, width), (width,), (width,)]),
        (lambda backend: lambda x: backend.gated(4 * x, "swiglu"), [(301, width)]),
        (lambda backend: lambda x: backend.gated(4 * x, "geglu"), [(301, width)]),
        (lambda backend: lambda x: backend.rotate(x[..., :width], angles), [(301, 3, 2 * width)]),
        (lambda backend: lambda x: backend.dropout(x, 0.3, noise, NoiseSite("a")), [(301, width)]),
        (lambda backend: lambda x, y: backend.dropout(x, 0.3, noise, NoiseSite("a"), y), [(301, width)] * 2),
    ]
    for function, shapes in cases:
        assert_same_function(function(FUSED), function(CpuBackend()), shapes, dtype, tolerance)


@TYPES
@pytest.mark.parametrize("classes", [0, 1, 37, 48])
def test_the_softmax_leaves_out_the_padding(kernels, dtype, tolerance, classes):
    torch.manual_seed(0)
    logits = (20 * torch.randn(9, 48)).to(dtype)
    labels = torch.randint(-1, classes, (9,))
    for backend in (FUSED, GENERIC):
        normalisers, peaks = backend.log_sum_exp(logits, classes)
        real = F.pad(logits.double()[:, :classes], (0, 48 - classes), value=-torch.inf)
        torch.testing.assert_close((normalisers, peaks), (real.logsumexp(1).float(), real.amax(1).float()))
        normalisers = logits.float().logsumexp(1)
        scales = torch.rand(9)
        expected = (real - normalisers[:, None]).exp() * scales[:, None] - 0.9 * F.one_hot(labels + 1, 49)[:, 1:]
        found = backend.softmax_gradient(logits.clone(), classes, normalisers, scales, labels, 0.9)
        assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_comes_out_of_every_kernel(kernels, bad):
    """Or a diverged run would go on, and not skip its steps."""
    x = torch.ones(2, 1, 40, dtype=torch.bfloat16)
    ones = torch.ones(40, dtype=torch.bfloat16)
    x[0, 0, 4] = bad
    starts = torch.tensor([0, 2], dtype=torch.int32)
    for result in (
        FUSED.attend(x, x, torch.ones_like(x), Offsets(starts, starts, 2, 2, (-1, -1))),
        FUSED.layer_norm(x[:, 0], ones, ones),
        FUSED.gated(x[:, 0], "swiglu"),
        FUSED.linear(x[:, 0], ones.expand(2, -1).contiguous()),
        DECODING.int8_linear(ones.expand(2, -1))(x[:, 0], None),
        DECODING.linear(x[:, 0], ones.expand(2, -1)),
        FUSED.log_sum_exp(x[:, 0], 40)[0],
    ):
        assert not result.isfinite().all()


@TYPES
@pytest.mark.parametrize("tokens", [1, 64, 333])
def test_products_with_padded_tokens(dtype, tolerance, tokens):
    backend = CpuBackend()
    backend._by_onednn = backend._packable
    shapes = [(tokens, 24), (200, 24), (200,)]
    assert_same_function(
        lambda *given: backend.linear(*given).relu_(), lambda *given: F.linear(*given).relu(), shapes, dtype, tolerance
    )
    assert_same_function(lambda x, w: backend.linear(x, w.T), torch.mm, [(tokens, 24), (24, 200)], dtype, tolerance)
    left = torch.randn(tokens, 2100).to(dtype)
    right = torch.randn(tokens, 24).to(dtype)
    total = torch.ones(2100, 24)
    backend.add_outer_products_(total, left, right)
    expected = 1 + left.double().T @ right.double()
    assert (total - expected).norm() < tolerance * expected.norm()


@pytest.fixture
def own_products():
    if not library.has_kernel("product", torch.bfloat16):
        pytest.skip("this CPU has no AVX-512 instructions for bf16")


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 2, 2), (333, 70, 202), (1031, 2102, 34), (7, 34, 8300)])
def test_our_own_products(own_products, tokens, inputs, outputs):
    """The shapes leave every kind of tile unfilled, and take several blocks along each axis."""
    shapes = [(tokens, inputs), (outputs, inputs), (outputs,)]
    assert_same_function(matrices.Bf16Linear.apply, F.linear, shapes, torch.bfloat16, 3e-3)
    transposed = [(tokens, inputs), (inputs, outputs)]
    assert_same_function(
        lambda x, w: matrices.Bf16Linear.apply(x, w.T, None), torch.mm, transposed, torch.bfloat16, 3e-3
    )


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_product_adds_its_weights_gradients_to_their_totals_without_rounding(own_products, is_transposed):
    weight = torch.nn.Parameter(torch.randn((6, 10) if is_transposed else (10, 6)).bfloat16())
    bias = torch.nn.Parameter(torch.zeros(10).bfloat16())
    bucket = Bucket([weight], weight.detach().flatten(), ALONE)
    biases = Bucket([bias], bias.detach(), ALONE)
    reducer = Reducer([bucket, biases], FUSED)
    reducer.start_step(passes=2)
    x = torch.randn(2, 50, 6).bfloat16()
    grad = torch.randn(2, 50, 10).bfloat16()
    for part, given in zip(map(torch.clone, x), grad, strict=True):
        y = matrices.Bf16Linear.apply(part.requires_grad_(), weight.T if is_transposed else weight, bias)
        torch.autograd.grad(y, part, given, retain_graph=True)  # as a layer that logs a saliency would
        y.backward(given)
    assert bucket.is_full
    expected = grad.flatten(0, 1).double().T @ x.flatten(0, 1).double()
    torch.testing.assert_close(bucket.reduced(), (expected.T if is_transposed else expected).flatten().float())
    torch.testing.assert_close(biases.reduced(), grad.float().sum((0, 1)))
    reducer.end_passes()
    (outside_a_step,) = torch.autograd.grad(
        matrices.Bf16Linear.apply(x[0], weight.T if is_transposed else weight, bias), bias, grad[0]
    )
    torch.testing.assert_close(outside_a_step, grad[0].sum(0))


@TYPES
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 3, 5), (77, 70, 202), (300, 2048, 64)])
def test_products_in_int8(kernels, dtype, tolerance, tokens, inputs, outputs):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(tokens, inputs), (outputs, inputs), (outputs,)])
    x[-1] *= 1000
    weight[0] = 0
    found = DECODING.int8_linear(weight)(x, bias)
    plain = GENERIC.int8_linear(weight)(x, bias)
    exact = F.linear(x.double(), weight.double(), bias.double())
    assert ((found - plain).norm(dim=1) <= 1e-3 * plain.norm(dim=1) + tolerance).all()
    assert ((found - exact).norm(dim=1) <= 0.02 * exact.norm(dim=1)).all()
    assert DECODING.int8_linear(weight)(x[:1], bias).equal(found[:1])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 5e-3), (torch.float16, 1e-3)])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 3, 5), (77, 71, 202), (300, 2048, 64)])
def test_a_tokens_product_in_decoding_is_the_same_in_any_batch(kernels, dtype, tolerance, tokens, inputs, outputs):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(tokens, inputs), (inputs, outputs), (outputs,)])
    exact = x.double() @ weight.double() + bias.double()
    for multiply in (DECODING.fixed_linear(weight.T), lambda x, bias: DECODING.linear(x, weight.T, bias)):
        found = multiply(x, bias)
        assert (found - exact).norm() < tolerance * exact.norm()
        assert torch.cat([multiply(part, bias) for part in x.split([0, 1, tokens - 1])]).equal(found)


@TYPES
@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_decoding_has_the_same_bits_packed_or_among_masked_keys(kernels, dtype, tolerance, causal):
    torch.manual_seed(0)
    count = 45
    before = 3
    given = torch.randn(3, before + count + 9, 2, 20).to(dtype)
    starts = torch.tensor([0, count], dtype=torch.int32)
    own = slice(before, before + count)
    packed = DECODING.attend(*given[:, own], Offsets(starts, starts, count, count, (-1, 0 if causal else -1)))
    rows = given.transpose(1, 2)[:, None]
    mask = torch.full((given.shape[1],), -torch.inf, dtype=dtype)
    mask[own] = 0
    assert DECODING.attend_padded(*rows, mask, 0, causal)[0, :, own].transpose(0, 1).equal(packed)
    assert DECODING.attend_padded(*rows[..., own, :], None, 0, causal)[0].transpose(0, 1).equal(packed)


@TYPES
@pytest.mark.parametrize(("classes", "k"), [(5, 5), (37, 1), (1000, 8)])
def test_the_likeliest_tokens_and_their_log_probabilities(kernels, dtype, tolerance, classes, k):
    torch.manual_seed(0)
    logits = (5 * torch.randn(9, classes + 3)).to(dtype)
    logits[0, 2:] = -torch.inf
    logits[1] = logits[1].sort().values
    values, columns = FUSED.top_k(logits[:, :classes], k)
    assert values.equal(logits[:, :classes].topk(k).values)
    assert values.equal(logits.gather(1, columns))
    assert all(len(set(row)) == k for row in columns.tolist())
    for exact in (None, (columns, values.float() + 0.5)):
        expected = GENERIC.log_softmax(logits.clone(), classes, exact)
        torch.testing.assert_close(FUSED.log_softmax(logits, classes, exact), expected)


@TYPES
def test_the_divergence_between_pairs_of_rows(kernels, dtype, tolerance):
    torch.manual_seed(0)
    logits = (3 * torch.randn(6, 40)).to(dtype)[:, :37]
    exact = logits.double().requires_grad_()
    log_p, log_q = exact.log_softmax(1).unflatten(0, (-1, 2)).unbind(1)
    expected = ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum()
    (wanted,) = torch.autograd.grad(expected, exact)
    found, gradient = FUSED.pair_divergence(logits, logits.float().logsumexp(1), ALONE)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (gradient - wanted).norm() <= tolerance * wanted.norm()


def test_bf16_decoding_tells_apart_likely_tokens_whose_logits_round_alike():
    vocabulary = materialize(VocabParallelEmbedding(30, 2, ALONE, FUSED), FUSED.device, torch.bfloat16)
    vocabulary.weight.data[:30] = torch.tensor([-40.0, 0])
    vocabulary.weight.data[[7, 21]] = torch.tensor([[-20, 0], [-20, 1 / 32]]).bfloat16()
    with torch.no_grad():
        (found,) = log_probabilities(vocabulary, torch.ones(1, 2).bfloat16())
    assert (found[21] - found[7]).item() == pytest.approx(1 / 32, abs=1e-5)


def test_a_common_tokens_gradient_adds_up_in_fp32():
    weight = torch.zeros(3, 4, dtype=torch.bfloat16, requires_grad=True)
    CpuBackend().look_up(weight, torch.tensor([1] * 1024 + [2])).sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 1024, 1]


@pytest.mark.parametrize("backend", [GENERIC, CpuBackend(), FUSED], ids=["generic", "eager", "fused"])
def test_a_norms_gradient_adds_up_in_fp32(backend):
    bias = torch.zeros(8, dtype=torch.bfloat16, requires_grad=True)
    backend.layer_norm(torch.randn(2048, 8).bfloat16(), torch.ones_like(bias), bias).backward(
        torch.ones(2048, 8).bfloat16()
    )
    assert bias.grad.tolist() == [2048] * 8


@pytest.mark.parametrize("options", [{}, LARGE_OPTIONS], ids=["paper", "large"])
def test_a_model_on_the_kernels_has_the_papers_loss_and_gradients(options):
    (model, weights) = random_model(backend=FUSED, **options)
    pairs = random_pairs(30, longest=30)
    batch = batch_of(pairs, AttentionBuilder.best(model.config, FUSED, torch.float32), loss=smoothed(0.1, 0.01))
    assert isinstance(batch.cross_sdpa, PackedAttention)
    found = model.float()(batch)
    expected = reference.summed_loss(weights, model.config, pairs, 0.1, 0.01)
    assert found.item() == pytest.approx(expected.item(), rel=1e-6)
    (found + expected).backward()
    for name, parameter in model.named_parameters():
        wanted = weights[name].grad
        assert (parameter.grad[: len(wanted)] - wanted).norm() < 1e-4 * wanted.norm(), name


@pytest.mark.parametrize("backend", [GENERIC, FUSED], ids=["hashed", "skipping"])
def test_dropout_masks_are_fair_and_depend_on_the_tokens_offset_alone(backend):
    def draw(step, place, offset, tokens):
        dropped = backend.dropout(
            torch.ones(tokens, 131), 0.25, backend.noise(1, step, offset, tokens), NoiseSite(place)
        )
        assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.75])
        return dropped.double().sign()

    mask = draw(1, "a", 0, 2000)
    assert torch.equal(draw(1, "a", 777, 100), mask[777:877])
    assert mask.mean() == pytest.approx(0.75, abs=0.005)
    for other in (draw(2, "a", 0, 2000), draw(1, "b", 0, 2000), mask.roll(1, 0), mask.roll(1, 1)):
        assert (mask * other).mean() == pytest.approx(0.75**2, abs=0.005)
