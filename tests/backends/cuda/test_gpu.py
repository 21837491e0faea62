"""The CUDA path against fp32 on the CPU: on a GPU by `make gpu`, and on the pretend one by `make test-cuda`.

The test process never touches the GPU itself, since neither CUDA nor autograd's threads survive a fork.
"""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from support.gpu import GPU, LARGE, RUN, SHORT, on_ranks, on_the_cpu, on_the_gpu, watch_steps
from support.harness import ROOT, assert_follows, layout, metric
from support.toy import LARGE_OPTIONS, batch_of, random_model, random_pairs

from manyheads.backends.generic import GENERIC
from manyheads.config.loading import load_config
from manyheads.data.corpora.synthetic import synthetic_corpus
from manyheads.model.attention.sdpa import AttentionBuilder, PackedAttention
from manyheads.ranks.layout import Layout
from manyheads.ranks.local_ranks import start_local_ranks
from manyheads.workflow.verify import TOLERANCES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPU, reason="run `make gpu` or `make test-cuda`")]

EXPERTS = (*SHORT, *layout("train.steps=3 model.experts=4 model.experts_per_token=2 model.kv_heads=2"))


@pytest.fixture
def experts_on_the_cpu(cpu_run, made_once):
    return made_once("experts", lambda folder: on_the_cpu("train", cpu_run[0], *EXPERTS, f"run_dir={folder}"))


@pytest.fixture(autouse=True)
def _two_ranks_on_any_machine(monkeypatch):
    if torch.cuda.device_count() == 1:
        monkeypatch.setenv("MANYHEADS_SHARE_GPU", "2")


def compare_with_the_cpu(options, grid):
    (on_cpu, _), (on_gpu, _) = (
        random_model(backend=one, d_model=32, heads=2, **options) for one in (GENERIC, grid.backend)
    )
    on_cpu.bfloat16().double()  # the same weights, so that only the arithmetic differs
    pairs = random_pairs(40, longest=30)
    expected = on_cpu(batch_of(pairs, AttentionBuilder.best(on_cpu.config, GENERIC, torch.float64)))
    batch = batch_of(pairs, AttentionBuilder.best(on_gpu.config, grid.backend, torch.bfloat16))
    assert isinstance(batch.cross_sdpa, PackedAttention)
    found = on_gpu.to(grid.device, torch.bfloat16)(batch)
    assert found.item() == pytest.approx(expected.item(), rel=1e-2)
    ours, theirs = (
        torch.cat([gradient.flatten().double().cpu() for gradient in torch.autograd.grad(total, model.parameters())])
        for total, model in ((found, on_gpu), (expected, on_cpu))
    )
    assert (ours - theirs).norm() < 5e-2 * theirs.norm()


@pytest.mark.parametrize(
    "options",
    [{}, LARGE_OPTIONS, {"window": 4}, {"window": 4, "global_tokens": 1, "random_blocks": 1, "block_size": 8}],
    ids=["paper", "large", "window", "bigbird"],
)
def test_flash_attention_in_bf16_has_the_cpus_loss_and_gradients(options):
    start_local_ranks(partial(compare_with_the_cpu, options), Layout(), 480)


@pytest.mark.parametrize(
    ("precision", "text"),
    [
        ("fp32", "train.compile=false"),
        ("fp16", "data=2 zero=2 offload=true train.compile=false"),
        ("bf16", "data=2 train.compile=false"),
        ("bf16", "data=2 zero=3 offload=true train.compile=false"),
        pytest.param("bf16", "data=2 zero=3 activation_checkpointing=true", marks=pytest.mark.slow),
        ("bf16", "tensor=2 activation_checkpointing=true train.compile=false"),
        ("bf16", "pipeline=2 train.compile=false"),
        ("bf16", "context=2 zero=3 activation_offload=true train.compile=false"),
        ("bf16", "pipeline=2 zero_bubble=true zero=2 activation_offload=true"),
    ],
)
def test_training_validating_and_resuming_follow_the_cpu(cpu_run, precision, text):
    config, expected = cpu_run
    settings = (config, *SHORT, f"train.precision={precision}", *layout(text))
    _, log = on_the_gpu("train", *settings, "train.steps=4", "train.validate_every=0")
    assert ("on cuda" in log, "Using padded attention" in log) == (True, precision == "fp32")
    assert "Turned off" not in log
    assert ("Compiling the layers" in log) == ("compile=false" not in text)
    assert "Resuming from step 4" in on_the_gpu("train", *settings, "train.compile=false")[1]
    assert_follows(RUN, expected, *TOLERANCES[precision])
    assert min(metric(RUN, "time/compute").values()) > 0


@pytest.mark.parametrize(
    "variant",
    [
        "model.attention=linformer model.layer_drop=0.3",
        "model.attention=performer train.sparsity.share=0.5 train.sparsity.end=2",
        "model.attention=reformer model.reversible=true",
    ],
)
def test_the_efficient_attentions_follow_the_cpu(cpu_run, variant):
    settings = [*SHORT, *layout(f"train.steps=2 train.samples=0 decode.max_tokens=3 model.norm=pre {variant}")]
    on_the_cpu("train", cpu_run[0], *settings, "run_dir=cpu")
    on_the_gpu("train", cpu_run[0], *settings, "train.precision=bf16", "train.compile=false")
    assert_follows(RUN, Path("cpu"), *TOLERANCES["bf16"])


def test_a_users_layers_and_loss_follow_the_cpu(cpu_run, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    )
    settings = ["model.attention=support.plugins:PlainAttention", "model.feed_forward=support.plugins:PlainFeedForward"]
    settings += [*SHORT, "train.steps=3", "train.loss=examples.confidence_penalty:ConfidencePenalty"]
    on_the_cpu("train", cpu_run[0], *settings, "run_dir=cpu")
    on_the_gpu("train", cpu_run[0], *settings, *layout("tensor=2 train.precision=bf16 train.compile=false"))
    assert_follows(RUN, Path("cpu"), *TOLERANCES["bf16"])


@pytest.mark.parametrize(
    ("method", "text"),
    [
        ("optimizer.name=muon optimizer.ema_decay=0.5 train.loss=r_drop", "data=2 zero=3 offload=true"),
        ("optimizer.name=adafactor train.loss.name=distillation train.loss.teacher={}", "tensor=2"),
    ],
    ids=["muon", "adafactor"],
)
def test_whole_matrices_and_divergences_follow_the_cpu(cpu_run, method, text):
    settings = [*SHORT, *layout(f"train.steps=2 train.valid_beam=0 train.samples=0 {method.format(cpu_run[1])}")]
    on_the_cpu("train", cpu_run[0], *settings, "run_dir=cpu")
    on_the_gpu("train", cpu_run[0], *settings, *layout(f"{text} train.precision=bf16 train.compile=false"))
    assert_follows(RUN, Path("cpu"), *TOLERANCES["bf16"])


@pytest.mark.parametrize(
    "text",
    [
        "data=1",
        pytest.param("tensor=2 sequence=true model.kv_heads=2 train.loss=r_drop", marks=pytest.mark.slow),
        "pipeline=2 virtual_stages=2 model.experts=4 train.compile=false",
        pytest.param(f"pipeline=2 cuts=[3] {LARGE}", marks=pytest.mark.slow),
        pytest.param(
            "data=2 zero=3 activation_checkpointing=true model.feed_forward=support.plugins:Traceable",
            marks=pytest.mark.slow,
        ),
        *(
            f"{text} train.compile=false"
            for text in (
                "model.attention=linformer",
                "model.attention=performer",
                "model.attention=reformer model.reversible=true model.norm=pre",
                "tensor=2",
                "data=2",
                "data=2 zero=2",
                "data=2 zero=2 offload=true",
                "data=2 zero=3 offload=true",
            )
        ),
    ],
    ids=lambda text: text.replace(LARGE, "large"),
)
def test_layers_compile_once_and_no_pass_waits_for_the_gpu(cpu_run, text):
    on_ranks(watch_steps, load_config(cpu_run[0], [*SHORT, "train.precision=auto", *layout(text)]))


def test_translations_are_the_cpus_and_come_in_every_precision(cpu_run):
    config, run = cpu_run
    arguments = ("translate", run, "--input", config.with_name("test.en"), "--as-is")
    expected, _ = on_the_cpu(*arguments)
    assert on_the_gpu(*arguments, "--precision=fp32")[0] == expected
    assert on_the_gpu(*arguments, "--precision=fp32", "--pipeline=2")[0] == expected
    for precision in ("auto", "fp16"):
        assert on_the_gpu(*arguments, "--precision", precision)[0].count("\n") == expected.count("\n")


@pytest.mark.parametrize(
    "text",
    [
        "tensor=2 sequence=true",
        "pipeline=2 virtual_stages=2 train.compile=false",
        "data=2 expert=2 zero=3 train.compile=false",
    ],
)
def test_experts_and_grouped_queries_follow_the_cpu(cpu_run, experts_on_the_cpu, text):
    on_the_gpu("train", cpu_run[0], *EXPERTS, "train.precision=bf16", *layout(text))
    assert_follows(RUN, experts_on_the_cpu, *TOLERANCES["bf16"])


GEMMA = (
    "model.encoder_layers=0 model.norm=pre model.norm_type=rms model.output_norms=true model.zero_centred_norms=true"
)
GEMMA += " model.attention_cap=5 model.logit_cap=5 model.positions=rotary model.max_positions=512"


@pytest.mark.parametrize(
    "text", [GEMMA, "train.loss=grpo train.loss.samples=2 train.loss.beta=0.1 train.precision=fp32", "train.loss=dpo"]
)
def test_prompts_rewards_and_preferences_follow_the_cpu(cpu_run, text):
    config, start = cpu_run
    overrides = [*SHORT, *layout(f"train.steps=2 train.compile=false decode.max_extra_tokens=4 {text}")]
    if "train.loss" in text:
        overrides.append(f"train.init_from={start}")
    if "dpo" in text:
        rows = [{"en": en, "chosen": de, "rejected": de[::-1]} for en, de in synthetic_corpus()["train"][:30]]
        Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        overrides += ["data.train=[{path: pairs.jsonl}]", "data.dir=null", "train.micro_batch_tokens=150"]
    on_the_cpu("train", config, *overrides, "run_dir=cpu")
    on_the_gpu("train", config, *overrides)
    assert_follows(RUN, Path("cpu"), *TOLERANCES["bf16"])
