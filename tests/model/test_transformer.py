"""The Transformer against the paper's formulas, with its sizes, costs and initial values."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.attention.varlen
import torch.nn.functional as F
from support import reference
from support.toy import ATTENTION, CPU, batch_of, random_model, random_pairs, smoothed
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from manyheads.backends.choice import choose_backend
from manyheads.backends.cuda import CudaBackend
from manyheads.config.loading import load_config, shipped_folder
from manyheads.config.resolved import ModelSpec
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.description import describe
from manyheads.model.losses import fused
from manyheads.model.positions.base import PositionSite
from manyheads.model.positions.relative import RelativeBias
from manyheads.model.transformer import Transformer
from manyheads.parallel.group import ALONE
from manyheads.parallel.parameters import initial_values, materialize
from manyheads.parallel.tensor import VocabParallelEmbedding

pytestmark = pytest.mark.quick


OPTIONS = [
    {},
    {"norm": "pre", "activation": "gelu"},
    {"activation": "swish", "positions": "learned", "tie_embeddings": False},
    {"d_k": 5, "d_v": 7, "d_model": 11, "encoder_layers": 1, "decoder_layers": 3},
    {"norm": "pre", "norm_type": "rms", "qk_norm": True, "activation": "swiglu", "positions": "rotary"},
    {"positions": "relative", "norm_type": "rms"},
    {"heads": 6, "kv_heads": 2, "positions": "rotary", "qk_norm": "self", "experts": 5},
    {
        "kv_heads": 1,
        "experts": 4,
        "experts_per_token": 2,
        "shared_experts": 2,
        "expert_every": 1,
        "activation": "swiglu",
    },
]
PAIRS = [*random_pairs(8), ([5, 6, 7] * 12, [8, 9] * 19)]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_logits_match_the_papers_formulas(options):
    model, weights = random_model(**options)
    expected = torch.cat([reference.logits(weights, model.config, *pair) for pair in PAIRS])
    torch.testing.assert_close(
        model(batch_of(PAIRS), read_out=lambda matrix, x: x @ matrix.weight[:29].T), expected, rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_gradients_match_the_papers_formulas(options):
    model, weights = random_model(**options)
    found = model(batch_of(PAIRS, loss=smoothed(0.1, 0.01)))
    expected = reference.summed_loss(weights, model.config, PAIRS, 0.1, 0.01)
    torch.testing.assert_close(found, expected)
    (found + expected).backward()
    for name, parameter in model.named_parameters():
        if name.endswith("router.bias"):  # the load alone moves it: see test_experts.py
            continue
        real = len(weights[name])
        torch.testing.assert_close(parameter.grad[:real], weights[name].grad, rtol=1e-5, atol=1e-6)
        assert not parameter.grad[real:].any()


@pytest.mark.parametrize("named", ["", "generic"])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
def test_fused_loss_matches_cross_entropy_over_several_chunks(smoothing, dtype, tolerance, named, monkeypatch):
    monkeypatch.setenv("MANYHEADS_BACKEND", named)
    backend = choose_backend()
    backend.loss_chunk_logits = 1
    torch.manual_seed(0)
    vocabulary = materialize(VocabParallelEmbedding(101, 16, ALONE, backend), CPU, dtype)
    vocabulary.weight.data[:101].normal_(std=0.5)
    x = torch.randn(700, 16).to(dtype).requires_grad_()
    labels = torch.randint(101, (700,))
    found, _, likelihood, right = fused.fused_cross_entropy(vocabulary, x, labels, smoothing, 0)
    logits = x.double() @ vocabulary.weight[:101].double().T
    expected = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    assert found.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    assert likelihood.item() == pytest.approx(
        F.cross_entropy(logits, labels, reduction="sum").item(), rel=tolerance / 10
    )
    assert right == (logits.argmax(1) == labels).sum() > 0
    for ours, theirs in zip(
        *(torch.autograd.grad(3 * total, (x, vocabulary.weight)) for total in (found, expected)), strict=True
    ):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_flash_spans_mean_the_same_as_padded_ones(monkeypatch):
    """The CUDA kernel is stood in for by its documented meaning, after its own shape check on meta tensors."""
    kernel = torch.nn.attention.varlen.varlen_attn

    def by_sentence(q, k, v, q_bounds, k_bounds, longest_q, longest_k, window_size):
        meta = [tensor.detach().to("meta") for tensor in (q.bfloat16(), k.bfloat16(), v.bfloat16(), q_bounds, k_bounds)]
        assert kernel(*meta, longest_q, longest_k, window_size=window_size).shape == q.shape
        assert (q_bounds.dtype, q_bounds.diff().max(), k_bounds.diff().max()) == (torch.int32, longest_q, longest_k)
        parts = (
            x.transpose(0, 1).split(b.diff().tolist(), 1) for x, b in ((q, q_bounds), (k, k_bounds), (v, k_bounds))
        )
        outputs = [
            F.scaled_dot_product_attention(*one, is_causal=window_size == (-1, 0)) for one in zip(*parts, strict=True)
        ]
        return torch.cat(outputs, 1).transpose(0, 1)

    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", by_sentence)
    model, _ = random_model()
    flash = AttentionBuilder(CudaBackend(ATTENTION.device), ATTENTION.dtype, kernel_limit=40)
    torch.testing.assert_close(model(batch_of(PAIRS, flash)), model(batch_of(PAIRS)))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_parameter_count_is_exact(options):
    model, weights = random_model(**options)
    assert describe(model.config, 29).parameter_count() == sum(values.numel() for values in weights.values())
    for layers in (range(1), range(1, 3), range(2, 4), range(4, 5)):
        stage = Transformer(model.config, 32, stages=[layers])
        assert describe(model.config, 32).parameter_count(layers) == sum(
            parameter.numel() for parameter in stage.parameters()
        )


@pytest.mark.parametrize("path", shipped_folder("configs").glob("*.yaml"), ids=lambda path: path.stem)
def test_parameter_count_is_exact_for_the_shipped_configs(path):
    config = load_config(path, ["train.init_from=start"])
    model = Transformer(config.resolved_model(), config.data.vocab_size)
    count = describe(config.resolved_model(), config.data.vocab_size).parameter_count()
    assert count == sum(math.prod(parameter.placement.shape) for parameter in model.parameters())
    if size := re.fullmatch(r"(\d+)([mb])", path.stem):
        assert count == pytest.approx(int(size[1]) * {"m": 1e6, "b": 1e9}[size[2]], rel=0.03)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_flops_match_torchs_counter(options):
    model, _ = random_model(vocab_size=32, **options)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(batch_of([([5] * 23, [6] * 15)] * 3)).backward()
    assert 3 * 3 * sum(describe(model.config, 32).flops(24, 16)) == counter.get_total_flops()


@pytest.mark.parametrize("causal", [False, True])
def test_relative_buckets_at_every_distance(causal):
    bias = materialize(
        RelativeBias(PositionSite("target" if causal else "source", ModelSpec(), ALONE)), CPU, torch.float32
    )
    bias.weight.data[:] = torch.arange(32)
    assert bias(None, lambda: torch.arange(-150, 150))[0].tolist() == [
        reference.t5_bucket(ahead, causal) for ahead in range(-150, 150)
    ]


def test_depth_scaled_initialisation_shrinks_only_each_sublayers_last_matrix():
    def bounds(init):
        model = Transformer(ModelSpec(encoder_layers=8, decoder_layers=3, d_model=8, d_ff=8, init=init), 8)
        return {name: parameter.placement.init.scales[0] for name, parameter in model.named_parameters()}

    plain = bounds("xavier")
    for name, bound in bounds("depth_scaled").items():
        is_last = name.endswith(("out.weight", "down.weight"))
        assert bound == pytest.approx(plain[name] / ((4 if name.startswith("encoder") else 3) if is_last else 1))


@pytest.mark.parametrize(("name", "millions"), [("base", 63), ("big", 214)])
def test_the_papers_sizes(name, millions):
    config = load_config(name)
    assert round(describe(config.resolved_model(), config.data.vocab_size).parameter_count() / 1e6) == millions


def test_initial_values_have_the_right_spread_and_any_range_of_them_agrees():
    model = Transformer(ModelSpec(encoder_layers=1, decoder_layers=1, d_model=64, heads=2, d_k=8, d_v=96), 500)
    whole = {}
    for name, parameter in model.named_parameters():
        size = math.prod(parameter.placement.shape)
        values = initial_values(7, name, parameter.placement, 0, size)
        np.testing.assert_array_equal(initial_values(7, name, parameter.placement, 13, size - 5), values[13:-5])
        whole[name] = values.reshape(parameter.placement.shape)
    assert whole["embeddings.shared.weight"].std() == pytest.approx(64**-0.5, rel=0.02)
    head = whole["encoder.0.self_attention.qkv.weight"][:112]
    assert abs(head[:16]).max() == pytest.approx(math.sqrt(6 / (64 + 16)), rel=0.01)
    assert abs(head[16:]).max() == pytest.approx(math.sqrt(6 / (64 + 192)), rel=0.01)
    assert (whole["decoder.0.norms.feed_forward.weight"] == 1).all()
    assert not whole["decoder.0.feed_forward.up.bias"].any()
    assert (whole["encoder.0.feed_forward.up.weight"] != whole["decoder.0.feed_forward.up.weight"]).all()


def test_micro_batches_with_dropout_add_up_to_the_whole_batch():
    model, _ = random_model(dropout=0.3)
    offsets = [sum(len(pair[side]) + 1 for pair in PAIRS[:4]) for side in (0, 1)]
    parts = model(batch_of(PAIRS[:4], noise=(1, 1))) + model(batch_of(PAIRS[4:], offsets=offsets, noise=(1, 1)))
    torch.testing.assert_close(parts, model(batch_of(PAIRS, noise=(1, 1))))
    assert not torch.isclose(parts, model(batch_of(PAIRS)))


def test_attention_dropout_repeats_and_survives_recomputation():
    model, _ = random_model(dropout=0, attention_dropout=0.3)

    def gradients(step):
        return torch.autograd.grad(model(batch_of(PAIRS, noise=(1, step))), list(model.parameters()))

    kept = gradients(1)
    assert not torch.allclose(kept[0], gradients(2)[0])
    for layer in model.blocks():
        layer.recomputes = True
    torch.testing.assert_close(gradients(1), kept)


def test_pipeline_cuts_weigh_the_output_projection():
    config = ModelSpec()
    costs = describe(config, 37000).flops(1, 1)
    slowest = max(sum(costs[layer] for layer in stage) for stage in describe(config, 37000).stages(3))
    assert slowest == min(max(sum(costs[:a]), sum(costs[a:b]), sum(costs[b:])) for a in range(13) for b in range(13))
    assert describe(config, 37000).stages(4)[-1] == range(12, 13)
    assert describe(config, 37000).stages(2, boundaries=[6]) == [range(6), range(6, 13)]
