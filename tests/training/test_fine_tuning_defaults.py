"""What a run that starts from another model gets by default."""

import json
import shutil
from pathlib import Path

import pytest
from support.harness import (
    checkpoints,
    layout,
    manyheads,
    pairs_in,
    refused,
    tensors,
    write_pairs,
)
from support.their_models import load

from manyheads import UserError
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.run_config import load_run_config

RUN = Path("runs/small")
ONE_STEP = layout("train.steps=1 train.validate_every=0 data.clean.max_ratio=null")


def test_a_fine_tune_gets_fine_tunings_defaults_and_no_model_key_is_ignored(trained):
    start = {"train": {"init_from": trained}}
    assert load_run_config(start).optimizer == load_run_config({"extends": "fine-tune"} | start).optimizer
    assert load_run_config({"extends": "tiny"} | start).optimizer.warmup_steps == 250
    assert load_run_config(start, ["optimizer.warmup_steps=9"]).optimizer.lr == 1e-4
    assert load_run_config(start, ["train.lora.rank=2"]).optimizer.lr == 1e-3
    with pytest.raises(UserError, match=r"which has model\.d_ff=64\. Leave out d_ff"):
        load_run_config(start | {"model": {"d_ff": 128, "dropout": 0.2}})


def test_a_new_router_learns_within_a_frozen_part(small, trained):
    settings = layout(f"train.init_from={trained} train.freeze=encoder model.experts=2 train.checkpoint_every=1")
    manyheads("train", small, *settings, "train.steps=2", "train.validate_every=0")
    first, second = map(tensors, checkpoints(RUN))
    learning = [name for name in first if name.startswith("encoder.") and (first[name] != second[name]).any()]
    assert learning and all(".router." in name for name in learning)


@pytest.mark.parametrize("family", ["mt5", "marian", "nllb"])
def test_a_fine_tune_gains_the_characters_that_its_text_needs(project, imported, family):
    pair = ("The œuvre of Åsa.", "Das Œuvre von Åsa.")
    write_pairs(Path("train"), [*pairs_in("train"), pair])
    tag = ["data.train.0.tag=>>deu<<"] if family == "marian" else []
    held_out = ("data.valid=null", "data.test=null")
    said = manyheads("train", project, f"train.init_from={imported(family)[1]}", *ONE_STEP, *tag, *held_out).err
    assert "Added 3 characters" in said
    old = ModelFolder(imported(family)[1]).tokenizer()
    new = ModelFolder.find(RUN).tokenizer()
    assert new.decode(new.encode_targets([pair[1]])[0]) == pair[1]
    others = [source for source, _ in pairs_in("test")]
    assert new.encode(others) == old.encode(others)
    manyheads("export", RUN, "--format=huggingface", "--output=out")
    tokenizer = load("out")[1]
    assert tokenizer.decode(tokenizer(pair[0]).input_ids, skip_special_tokens=True) == pair[0]


def test_a_tokenizer_that_names_no_type_gains_characters_and_a_student_takes_them(project, imported):
    shutil.copytree(imported("mt5")[0], "theirs")
    described = json.loads(Path("theirs/tokenizer.json").read_text())
    del described["model"]["type"]  # as in t5-small's
    Path("theirs/tokenizer.json").write_text(json.dumps(described))
    manyheads("import", "theirs", "--output=base")
    write_pairs(Path("train"), [*pairs_in("train"), ("Åsa.", "Åsa!")])
    tune = ("train", project, "train.init_from=base", *ONE_STEP)
    assert "Added 1 character" in manyheads(*tune, "train.lora.rank=2").err
    assert "different data.add_characters" in refused(*tune, "data.add_characters=false", "run_dir=other")
    assert "added 1 character" in manyheads("export", RUN, "--format=peft", "--output=adapter").out
    manyheads(*tune, f"train.loss={{name: distillation, teacher: {RUN}}}", "run_dir=student", "data.dir=own")
    assert ModelFolder.find(Path("student")).card.tokenizer_sha256 == ModelFolder.find(RUN).card.tokenizer_sha256
