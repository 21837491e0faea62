"""LoRA and frozen weights: against PEFT, on every kind of layout, and in checkpoints."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from support.harness import (
    Command,
    assert_follows,
    assert_same_state,
    assert_weights_are_close,
    at_step,
    checkpoints,
    flip_a_bit,
    layout,
    manyheads,
    metric,
    pairs_in,
    refused,
    tensors,
    term_at,
    write_pairs,
)
from support.parity import assert_same_logits
from support.their_models import load
from support.toy_tasks import write_task

from manyheads import Translator
from manyheads.checkpoint.model_folder import ModelFolder

SETTINGS = layout("train.steps=4 train.valid_beam=0 train.checkpoint_every=2 data.clean.max_ratio=null")


@pytest.fixture(scope="module")
def tuning(imported, small, tmp_path_factory):
    """The command that adapts a model with biases, tied embeddings and a position table; and its run on one rank."""
    folder = tmp_path_factory.mktemp("lora")
    command = ("train", small, f"train.init_from={imported('bart')[1]}", f"data.dir={folder}/data", *SETTINGS)
    command += ("train.lora={rank: 3, targets: [query, value, out, feed_forward]}",)
    manyheads(*command, f"run_dir={folder}/one")
    return command, folder / "one"


@pytest.mark.parametrize(
    "split",
    [
        "tensor=2 data=2",
        "tensor=2 sequence=true pipeline=2 virtual_stages=2 activation_checkpointing=true",
        "data=3 zero=3 train.micro_batch_tokens=60",
        "data=2 zero=2 offload=true",
        "pipeline=2 cuts=[4]",  # the last stage has nothing that learns
    ],
)
def test_a_layout_follows_one_process(tuning, split):
    command, one = tuning
    manyheads(*command, "run_dir=split", *layout(split))
    assert_follows(Path("split"), one)
    assert_weights_are_close(Path("split"), one)


def test_a_first_stage_that_is_all_frozen_follows_one_process(tuning):
    command = (*tuning[0], "train.lora=null", "train.freeze=[embeddings,encoder]")
    manyheads(*command, "run_dir=one")
    manyheads(*command, "run_dir=split", *layout("pipeline=2 cuts=[2] data=2"))
    assert_follows(Path("split"), Path("one"))


@pytest.mark.parametrize("split", ["data=1", "data=2 zero=3"])
def test_frozen_weights_have_no_gradient_no_state_and_no_copy_yet_stay_exact(tuning, imported, split):
    def check(trainer, _):
        learning = [each for name, each in trainer.model.named_parameters() if ".lora." in name]
        assert [each for each in trainer.model.parameters() if each.requires_grad] == learning
        assert all(each.grad is None and each.dtype == torch.bfloat16 for each in trainer.model.parameters())
        held = sum(map(len, trainer.engine.state.optimizer.partitions)) * trainer.grid.data.size
        assert held < 1.1 * sum(np.prod(each.placement.shape) for each in learning)

    manyheads(*tuning[0], "run_dir=run", "train.precision=bf16", *layout(split), before=at_step(check))
    assert_follows(Path("run"), tuning[1], loss=2e-2, grad_norm=0.1)
    start = tensors(imported("bart")[1])
    last = checkpoints(Path("run"))[-1]
    np.testing.assert_equal(
        {name: values for name, values in tensors(last).items() if ".lora." not in name},
        {name: values for name, values in start.items() if not name.startswith("kept.")},
    )
    assert all(".lora." in name for name in tensors(last, "optimizer"))
    own = [name for name, each in ModelFolder(last).weights.index.tensors.items() if "/" not in each.pieces[0].file]
    assert own and all(".lora." in name for name in own)


def test_a_run_resumes_without_its_start_and_mends_its_frozen_weights_with_it(tuning, imported):
    shutil.copytree(imported("bart")[1], "start")
    command = (*tuning[0], "train.init_from=start", "run_dir=run")
    one = tuning[1]
    assert Command(*command, before=term_at(1)).finish().code
    (frozen,) = Path("run/checkpoints/frozen").glob("*.safetensors")
    flip_a_bit(frozen)
    Path("start").rename("away")
    assert "frozen/weights-00000-000.safetensors is damaged" in Command(*command).finish().err
    Path("away").rename("start")
    assert "made again from train.init_from" in Command(*command, before=term_at(2)).finish().err
    shutil.rmtree("start")
    written = frozen.stat().st_mtime_ns
    manyheads(*command)
    assert frozen.stat().st_mtime_ns == written
    assert_same_state(Path("run"), one)
    assert metric(Path("run"), "valid/loss") == metric(one, "valid/loss")


def test_the_loss_follows_pefts_from_the_same_start(imported, project):
    """One batch holds the whole corpus, so PEFT needs no knowledge of our order."""
    (theirs, ours) = imported("mt5")
    pairs = pairs_in("train")[:6]
    write_pairs(Path("train"), pairs)
    settings = "train.steps=8 train.checkpoint_every=1 train.keep_checkpoints=9 train.validate_every=0 model.dropout=0"
    settings += " train.label_smoothing=0 optimizer.schedule=constant optimizer.warmup_steps=0 optimizer.lr=0.01"
    model, tokenizer = load(theirs)
    sources, targets = zip(*pairs, strict=True)
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch.labels[batch.labels == tokenizer.pad_token_id] = -100
    settings += (
        f" train.batch_tokens={max(batch.attention_mask.sum(), (batch.labels >= 0).sum())} data.clean.max_ratio=null"
    )
    manyheads("train", project, f"train.init_from={ours}", "train.lora={rank: 4, alpha: 12}", *layout(settings))
    run = Path("runs/small")

    # While each `b` is zero, `a` has no gradient and only decays. So the first checkpoint shows how it began.
    manyheads("export", checkpoints(run)[0], "--format=peft", "--output=first")
    model = peft.PeftModel.from_pretrained(model, "first", is_trainable=True).eval()
    learning = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for name, each in learning.items():
        each.data *= 0 if "lora_B" in name else 1 / (1 - 0.01 * 0.1)
    optimizer = torch.optim.AdamW(learning.values(), 0.01, (0.9, 0.98), 1e-9, weight_decay=0.1)
    losses = []
    for _ in range(8):
        (loss := model(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(learning.values(), 0.9)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert list(metric(run, "train/loss").values()) == pytest.approx(losses, rel=1e-4)
    assert losses[-1] < 0.9 * losses[0]
    assert len(learning) == 2 * (2 * 7 + 2 * 11)


@pytest.mark.parametrize(
    ("family", "task"), [("bart", None), ("gpt2", "language_modeling"), ("bert", "classification")]
)
def test_an_adapter_on_the_original_model_and_the_merged_model_are_ours(imported, tuning, family, task):
    theirs, ours = imported(family)
    if task:
        command = (write_task("task", task), f"train.init_from={ours}", "train.steps=3", "run_dir=run")
        manyheads("train", *command, "train.lora={rank: 2, targets: [query, value, down]}")
    run = "run" if task else tuning[1]
    pairs = [("the dog runs", "der Hund läuft")]
    for target in ("huggingface", "peft"):
        manyheads("export", run, f"--format={target}", f"--output={target}")
    merged, tokenizer = load("huggingface")
    assert_same_logits(run, merged, tokenizer, pairs)
    original = type(merged).from_pretrained(theirs, config=merged.config)
    assert_same_logits(run, peft.PeftModel.from_pretrained(original, "peft"), tokenizer, pairs)


def test_the_average_and_a_run_that_starts_from_it_have_the_adapters(tuning):
    command, one = tuning
    shutil.copytree(one, "run")
    manyheads("average", "run", "--last=1")
    shutil.rmtree("run/checkpoints")
    manyheads(*command, "run_dir=next", "train.init_from=run/model", "train.steps=1", *layout("tensor=2"))
    assert metric(Path("next"), "valid/loss")[0] == pytest.approx(metric(one, "valid/loss")[4], rel=1e-5)


def test_mistakes_are_named(tuning, imported, small):
    command = (*tuning[0], "run_dir=run")
    assert "no projection is named q_proj" in refused(*command, "train.lora.targets=q_proj")
    assert "needs train.init_from" in refused("train", small, "train.lora.rank=2")
    assert "did you mean train.lora" in refused("train", small, "model.lora.rank=2")
    assert "has no adapters" in refused("export", imported("bart")[1], "--format=peft", "--output=out")


def test_evaluate_takes_an_import_or_a_checkpoint_and_leaves_the_runs_scores(tuning, imported, small):
    start = imported("bart")[1]
    short = ("decode.max_tokens=5", "--precision=fp32")
    shutil.copytree(tuning[1], "run")
    manyheads("evaluate", "run", *short)
    saved = Path("run/scores.json").read_text()
    assert "held-out (30 sentences)" in manyheads("evaluate", checkpoints(Path("run"))[0], *short).out
    manyheads("evaluate", start, "--config", small, "--output=before", *short, "decode.max_extra_tokens=50")
    assert Path("run/scores.json").read_text() == saved
    sources = [source for source, _ in pairs_in(small.parent / "test")]
    expected = Translator(start, precision="fp32", max_tokens=5).translate(sources)
    assert Path("before/translations/held-out.txt").read_text().split("\n")[:-1] == expected
    files = f"data.test.held-out={{source: {small.parent}/test.en, target: {small.parent}/test.de}}"
    said = manyheads("evaluate", start, files, "data.target_lang=de", *short).out
    assert f"{json.loads(Path('before/scores.json').read_text())['held-out']['chrf']:.2f}" in said
    assert "nothing to evaluate on" in refused("evaluate", start)
