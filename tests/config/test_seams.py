"""Naming a class in a config, and what ordinary torch code may do in one."""

import ast
import math
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import plugins
from support.harness import ROOT
from support.toy import batch_of, inference, random_model, random_pairs, smoothed

import manyheads
from manyheads import UserError
from manyheads.backends.cpu.fused import FusedCpuBackend
from manyheads.backends.generic import GENERIC
from manyheads.checkpoint.run_folder import RunFolder, fixed_changes
from manyheads.config import seams
from manyheads.config.loading import load_config
from manyheads.config.optimizer import OptimizerConfig
from manyheads.config.resolved import ModelSpec
from manyheads.config.train import TrainConfig
from manyheads.data.examples import Sentences
from manyheads.data.loader.stream import StepCounts
from manyheads.model.attention.sdpa import AttentionBuilder, PackedAttention
from manyheads.model.description import describe
from manyheads.model.inference import Decoding, Inference
from manyheads.parallel.grid import Grid
from manyheads.parallel.parameters import initial_values

pytestmark = pytest.mark.quick


PLAIN = {"attention": "support.plugins:PlainAttention", "feed_forward": "support.plugins:PlainFeedForward"}
PAIRS = random_pairs(6)


@pytest.mark.parametrize("seam", [*seams.IN_CONFIG.values(), seams.FAMILIES], ids=lambda seam: seam.key)
def test_a_built_in_class_can_be_named_as_a_users_is_and_its_interface_is_public(seam):
    for name, place in seam.built_in.items():
        assert seam.load(f"manyheads.{place}") is seam.find(name)
        assert issubclass(seam.find(name), getattr(manyheads, seam.interface.partition(":")[2]))


def test_settings_are_typed_filled_in_and_survive_the_run_folder():
    name = PLAIN["feed_forward"]
    config = load_config("tiny", [f"model.feed_forward={name}", "model.feed_forward.weight=2"])
    assert config.model.feed_forward.model_dump() == {"name": name, "weight": 2.0, "dropout": 0.2}
    config.run_dir.mkdir(parents=True)
    RunFolder(config.run_dir).write_config(config)
    assert RunFolder(config.run_dir).read_config() == config
    assert list(fixed_changes(config, load_config("tiny", [f"model.feed_forward={name}"]))) == [
        "model.feed_forward.weight was 2.0 and is now 0.5"
    ]
    assert f"name was {name} and is now dense" in next(fixed_changes(config, load_config("tiny")))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.attention=linear", "must be one of multi_head, linformer, performer, reformer, or package.module:Name"),
        ("model.attention=absent.module:A", "there is no module absent.module"),
        ("model.attention=support.plugins:Absent", "support.plugins has no class Absent"),
        ("model.attention=support.plugins:Sgd", "must be a subclass of manyheads.Attention"),
        ("train.loss=os:system", "must be a subclass of manyheads.Loss"),
        ("task=broken:A", r"importing broken failed in .*broken.py, line 2: ZeroDivisionError"),
        ("train.callbacks=[needy:A]", "ModuleNotFoundError: No module named 'absent'"),
        (f"model.feed_forward={PLAIN['feed_forward']} model.feed_forward.wait=1", "no setting wait: it has weight, d"),
        (f"model.feed_forward={PLAIN['feed_forward']} model.feed_forward.weight=a", "model.feed_forward.weight='a'"),
        ("optimizer=support.plugins:OwnBetas", "optimizer.betas is a key already"),
        ("model.attention.rank=4", "model.attention.rank"),
        ("optimizer.warmup=4", r"unknown key optimizer.warmup \(did you mean optimizer.warmup_steps"),
        ("task=language_modeling score.metrics=chrf", "takes no score.metrics"),
        ("train.best_by=length_gap", "must be one of loss, bleu, chrf"),
    ],
)
def test_a_wrong_choice_is_named(overrides, message, monkeypatch):
    Path("broken.py").write_text("x = 1\n1 / 0")
    Path("needy.py").write_text("import absent")
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(UserError, match=message):
        load_config("tiny", overrides.split())


def test_settings_of_any_type_read_back_as_they_were_written():
    config = load_config("tiny", ["train.loss=support.plugins:Typed", "run_dir=."])
    RunFolder(config.run_dir).write_config(config)
    settings = RunFolder(config.run_dir).read_config().train.loss.settings
    assert (settings.order, settings.sizes, settings.version) == (2, [1, 0.5, True], "1.10")


def test_an_optimizer_by_its_name_alone_keeps_the_sections_other_keys():
    Path("c.yaml").write_text("extends: tiny\noptimizer: support.plugins:Sgd")
    for config in (load_config("c.yaml"), load_config("tiny", [("optimizer", plugins.Sgd)])):
        assert (config.optimizer.cls, config.optimizer.warmup_steps) == (plugins.Sgd, 250)


def test_classes_from_one_function_stay_apart_and_one_that_cannot_be_sent_spoils_nothing(monkeypatch, caplog):
    def make(held):
        class Made(manyheads.Callback):
            value = held

        return Made

    monkeypatch.setattr(seams, "USER_CLASSES", {})
    config = load_config("tiny", [("train.callbacks", [make(1), make(2), make(threading.Lock())])])
    assert [choice.cls.value for choice in config.train.callbacks[:2]] == [1, 2]
    assert list(seams.pack_user_classes()) == [choice.name for choice in config.train.callbacks[:2]]
    assert "cannot be sent to another process" in caplog.text


def test_a_bias_and_grouped_queries_mean_the_same_with_the_kernels_without_them_and_in_decoding():
    plain, fused = (
        random_model(attention="support.plugins:Alibi", backend=each)[0] for each in (GENERIC, FusedCpuBackend())
    )
    seen = []
    plain.decoder["0"].self_attention.register_forward_hook(lambda module, given, y: seen.extend([module, given[0], y]))
    expected = inference(plain).log_probabilities(batch_of(PAIRS[:1]))
    module, x, y = seen[:3]
    apart = torch.arange(len(x))[:, None] - torch.arange(len(x))
    keys, values = module.kv(x).chunk(2, -1)
    for head, queries in enumerate(module.q(x).split(4, 1)):
        scores = (queries @ keys.T / 2 - 0.5 ** (head + 1) * apart).masked_fill(apart < 0, -torch.inf)
        torch.testing.assert_close(y.split(4, 1)[head], scores.softmax(1) @ values)
    backend = fused.encoder["0"].backend
    on_kernels = Inference(fused.float(), Grid(backend), AttentionBuilder.best(fused.config, backend, torch.float32))
    batch = batch_of(PAIRS, on_kernels.attention)
    decoding = Decoding(on_kernels, Sentences.from_ids([PAIRS[0][0]]))
    assert isinstance(batch.decoder_sdpa[None], PackedAttention)
    stepwise = torch.cat([decoding.step(token[None], torch.tensor([0])) for token in batch.target.ids[: len(x)]])
    for found in (on_kernels.log_probabilities(batch)[: len(x)], stepwise):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_wrong_shapes_and_taken_names_are_refused():
    with pytest.raises(UserError, match=r"sdpa takes \[\d+ tokens, heads, size\]"):
        random_model(attention="support.plugins:WithoutHeads")[0](batch_of(PAIRS))
    with pytest.raises(UserError, match="logs train/accuracy itself"):
        random_model()[0](batch_of(PAIRS, loss=lambda output: output.log("accuracy", output.labels)))


def test_a_setting_that_is_named_like_a_path_stays_text(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("named.py").write_text(
        "import manyheads\nclass A(manyheads.Loss):\n    class Settings(manyheads.Settings):\n        source: str"
    )
    Path("c.yaml").write_text("train: {loss: {name: 'named:A', source: no}}")
    assert load_config("c.yaml").train.loss.settings.source == "no"


def test_ordinary_parameters_keep_their_own_initialisation_and_torchs_generator_is_left_alone():
    def values(seed, name):
        placement = model.get_parameter(name).placement
        return initial_values(seed, name, placement, 0, math.prod(placement.shape)).reshape(placement.shape)

    before = torch.get_rng_state()
    model = describe(ModelSpec(d_model=8, heads=2, **PLAIN), 16).outline
    first, other_seed, other_layer = (
        values(s, f"encoder.{n}.self_attention.qkv.weight") for s, n in ((1, 0), (2, 0), (1, 1))
    )
    np.testing.assert_allclose(first.T @ first, np.eye(8), atol=1e-5)
    assert not np.allclose(first, other_seed) and not np.allclose(first, other_layer)
    np.testing.assert_equal(values(1, "encoder.0.self_attention.qkv.weight"), first)
    assert values(1, "decoder.0.self_attention.temperature") == 0.75
    assert torch.equal(torch.get_rng_state(), before)


def test_the_description_counts_a_users_parameters_and_products():
    ours, theirs = (describe(ModelSpec(d_model=8, d_ff=4, heads=2, **options), 16) for options in ({}, PLAIN))
    attention = 8 + 1
    feed_forward = (64 + 16 + 64 + 2 * 8 * 16) - (2 * 8 * 4 + 4 + 8)
    assert theirs.parameter_count() - ours.parameter_count() == 12 * (attention + feed_forward)
    assert theirs.parameter_count(range(1, 2), 2) == 4 * 64 + 9 + 2 * 64 + 16 + 8 * 16 + 4 * 8
    assert theirs.flops(1, 1)[0] - ours.flops(1, 1)[0] == 2 * (2 * 64 + 2 * 8 * 16 - 2 * 8 * 4)


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_layers_term_has_the_value_and_gradient_of_adding_it_to_the_loss_by_hand(recomputes):
    sides = [sum(len(pair[side]) + 1 for pair in PAIRS) for side in (0, 1)]
    with_term, _ = random_model(feed_forward=PLAIN["feed_forward"])
    by_hand, _ = random_model(feed_forward={"name": PLAIN["feed_forward"], "weight": 0})
    outputs = []
    for ours, theirs in zip(with_term.blocks(), by_hand.blocks(), strict=True):
        ours.recomputes = recomputes
        theirs.feed_forward.register_forward_hook(lambda *seen: outputs.append(seen[2].square().mean()))
    batch, again = (batch_of(PAIRS, noise=(1, 1), step=StepCounts(*sides, 1)) for _ in range(2))
    found = with_term(batch)
    expected = by_hand(again) + 0.5 * sum(outputs)
    (found + expected).backward()
    assert (found + batch.sums.loss).item() == pytest.approx(expected.item(), rel=1e-6)
    assert batch.sums.means["energy/decoder.01"].item() == pytest.approx(outputs[3].item(), rel=1e-6)
    for ours, theirs in zip(with_term.parameters(), by_hand.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-5, atol=1e-7)


def test_torchs_dropout_does_not_depend_on_the_micro_batches():
    model, _ = random_model(dropout=0, **PLAIN)
    offsets = [sum(len(pair[side]) + 1 for pair in PAIRS[:2]) for side in (0, 1)]
    parts = model(batch_of(PAIRS[:2], noise=(1, 1))) + model(batch_of(PAIRS[2:], offsets=offsets, noise=(1, 1)))
    torch.testing.assert_close(parts, model(batch_of(PAIRS, noise=(1, 1))))
    assert not torch.isclose(parts, model(batch_of(PAIRS, noise=(1, 2))))


def test_a_users_attention_decodes_with_the_cache_as_it_trains():
    model, _ = random_model(**PLAIN)
    batch = batch_of(PAIRS[:1])
    decoding = Decoding(inference(model.eval()), Sentences.from_ids([PAIRS[0][0]]))
    stepwise = torch.cat([decoding.step(token[None], torch.tensor([0])) for token in batch.target.ids])
    torch.testing.assert_close(stepwise, inference(model).log_probabilities(batch))


def test_hooks_fire_on_every_module_in_training_and_in_decoding():
    model, _ = random_model(norm="pre")
    modules = {name: each for name, each in model.named_modules() if not isinstance(each, torch.nn.ModuleDict)}
    fired = set()
    backward = []
    hidden = []
    for name, module in modules.items():
        module.register_forward_hook(lambda *_, name=name: fired.add(name))
    up = model.encoder["0"].feed_forward.up
    up.register_forward_hook(lambda *seen: hidden.append(seen[2]))
    up.register_full_backward_hook(lambda *_: backward.append(1))
    model(batch_of(PAIRS)).backward()
    assert (fired, backward) == (set(modules), [1])
    assert hidden[0].min() < 0, "the ReLU overwrote what the hook kept"
    fired.clear()
    Decoding(inference(model), Sentences.from_ids([[4]])).step(torch.tensor([2]), torch.tensor([0]))
    assert fired == set(modules) - {""}


@pytest.mark.parametrize(
    ("name", "message"),
    [("WithAMean", "energy must have a value for each of"), ("WritesToASplitWeight", "`init`"), ("Copied", "deepcopy")],
)
def test_what_would_depend_on_the_layout_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        random_model(feed_forward=seams.name_of(getattr(plugins, name)))[0](batch_of(PAIRS))


def test_the_examples_loss_is_its_formula():
    loss = seams.LOSSES.load("examples.confidence_penalty:ConfidencePenalty")
    (model, _) = random_model()
    batch = batch_of(PAIRS, loss=loss(TrainConfig(), loss.Settings(weight=0.3)))
    logits = model(batch, read_out=lambda matrix, x: x @ matrix.weight[:29].T)
    entropy = torch.distributions.Categorical(logits=logits).entropy().sum()
    found = model(batch)
    expected = model(batch_of(PAIRS, loss=smoothed(0.1))) - 0.3 * entropy
    torch.testing.assert_close(found + batch.sums.loss, expected)
    assert batch.sums.means["train/accuracy"] == (logits.argmax(1) == batch.labels).sum()
    torch.testing.assert_close(*(torch.autograd.grad(total, model.parameters()) for total in (found, expected)))


def test_the_examples_optimizer_is_torchs_adamax():
    ours = seams.OPTIMIZERS.load("examples.adamax:AdaMax")(OptimizerConfig())
    torch.manual_seed(0)
    weights = torch.randn(50)
    state = {name: torch.zeros(50) for name in ours.state}
    theirs = torch.optim.Adamax([expected := weights.clone()], lr=0.1, betas=(0.9, 0.98), eps=1e-9)
    for count in range(1, 6):
        expected.grad = torch.randn(50)
        ours.step(weights, expected.grad, state, 0.1, 0, count)
        theirs.step()
    torch.testing.assert_close(weights, expected)


def test_each_example_is_short_and_uses_only_public_names():
    paths = list((ROOT / "examples").glob("*.py"))
    assert len(paths) >= 5
    for text in map(Path.read_text, paths):
        assert text.count("\n") < 80
        assert "from manyheads" not in text
        assert set(re.findall(r"manyheads\.(\w+)", text)) <= set(manyheads.__all__)


def test_nothing_outside_a_task_knows_its_name():
    defaults = {
        "choice.py",
        "manifest.py",
        "seams.py",
        "columns.py",
        "tables.py",
    }  # a column may be called "translation"
    for path in (path for path in (ROOT / "manyheads").rglob("*.py") if "tasks" not in path.parts):
        texts = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        assert path.name in defaults or not texts & set(seams.TASKS.built_in), path
