"""A run keeps the values that it began with, though defaults and shipped configs have changed since."""

import json
import re
from pathlib import Path

import pytest
import yaml
from support.harness import ROOT, copy_of_release, manyheads, metric, refused

from manyheads.config.loading import earlier_releases, load_config, read_sources

HEADER = "# The resolved config of this run, written by manyheads.\n"
# The keys that came after format 2, with the values that they had in effect until then.
LATER_KEYS = {
    ("data", "character_coverage"): 1,
    ("data", "length_ratio"): 1,
    ("data", "add_characters"): False,
    ("train", "always_learn"): [],
}
# These keys are free to change in a run, so small files can stand in for a download.
SMALL_TEXT = (
    "data.source_lang=en",
    "data.target_lang=de",
    "data.train=[{source: valid.en, target: valid.de}]",
    "data.valid=null",
    "data.test=null",
    "data.tokenizer=runs/translation/model/tokenizer.model",
    "parallel.data=1",
)


def recorded_config(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def begin_run_of_shipped(name):
    """Leave a run of one step, with the config.yaml that the first release wrote for this shipped config."""
    copy_of_release("format-1", Path.cwd())
    lines = Path("shipped.jsonl").read_text().replace("/project", str(Path.cwd())).splitlines()
    values = next(values for values in map(json.loads, lines) if Path(values["run_dir"]).name == name)
    record = Path("runs", name, "config.yaml")
    record.parent.mkdir()
    values["data"] |= {"source_lang": "en", "target_lang": "de"}
    record.write_text(HEADER + yaml.safe_dump(values))
    manyheads("train", record, *SMALL_TEXT, "train.steps=1", "train.precision=fp32")
    record.write_text(HEADER + yaml.safe_dump(values))  # training wrote it again, in today's form
    return values


@pytest.mark.parametrize(
    ("release", "config", "run", "step"),
    [
        ("format-1", "translation.yaml", "runs/translation", 200),
        ("format-2", "dense.yaml", "runs/dense", 100),
        ("format-2", "runs/dense/config.yaml", "runs/dense", 100),
        ("format-2", "lora.yaml", "runs/lora", 20),
    ],
)
def test_a_run_keeps_what_later_keys_were_in_effect(release, config, run, step):
    copy_of_release(release, Path.cwd())
    begun = recorded_config(run)
    assert not any(key in begun[section] for section, key in LATER_KEYS)
    for last in (step + 1, step + 2):  # the second start reads the config that the first wrote
        log = manyheads("train", config, f"train.steps={last}", "train.validate_every=0").err
        assert f"Resuming from step {last - 1}" in log
        now = recorded_config(run)
        assert {(section, key): now[section][key] for section, key in LATER_KEYS} == LATER_KEYS


def test_an_old_run_refuses_another_value_for_a_later_key():
    copy_of_release("format-2", Path.cwd())
    message = refused("train", "dense.yaml", "train.steps=101", "data.character_coverage=0.99")
    assert "data.character_coverage was 1.0 and is now 0.99" in message


def test_a_run_of_a_shipped_config_that_has_changed_is_refused_with_the_command_that_continues_it():
    begun = begin_run_of_shipped("multi30k")
    message = refused("train", "multi30k", *SMALL_TEXT, "train.steps=2")
    assert "holds a different run" in message
    command = re.search(r"manyheads train (\S+/config\.yaml)", message)
    assert command, message
    assert Path(command[1]).samefile("runs/multi30k/config.yaml")

    assert "Resuming from step 1" in manyheads("train", command[1], *SMALL_TEXT, "train.steps=2").err
    now = recorded_config("runs/multi30k")
    assert now["optimizer"]["name"] == "adamw"
    del begun["model"]["labels"]  # it is no longer a key of a config
    for section in ("model", "optimizer"):
        assert {key: now[section][key] for key in begun[section]} == begun[section]
    assert metric(Path("runs/multi30k"), "train/lr")[2] == pytest.approx(0.006 * 2 / 400)


@pytest.mark.quick
def test_every_shipped_config_of_the_last_release_can_be_read_as_it_was():
    for line in (ROOT / "tests/fixtures/format-2/shipped.jsonl").read_text().splitlines():
        released = json.loads(line)
        name = Path(released["run_dir"]).name
        now = load_config(read_sources(name, release=earlier_releases()[0]).values).model_dump(mode="json")
        for section in ("model", "optimizer", "train", "average", "decode"):
            shared = now[section].keys() & released[section].keys()
            assert {key: now[section][key] for key in shared} == {key: released[section][key] for key in shared}, name
        for key in ("vocab_size", "vocab_type"):
            assert now["data"][key] == released["data"][key], name


def test_a_run_that_extends_a_shipped_config_keeps_its_settings_though_that_has_changed():
    begun = begin_run_of_shipped("tiny")
    Path("mine.yaml").write_text("extends: tiny\nrun_dir: runs/tiny\ntrain: {log_every: 1}")
    assert "model.dropout was" in refused("train", "mine.yaml", *SMALL_TEXT, "model.dropout=0.2")
    for last in (2, 3):
        assert (
            f"Resuming from step {last - 1}" in manyheads("train", "mine.yaml", *SMALL_TEXT, f"train.steps={last}").err
        )
    now = recorded_config("runs/tiny")
    assert now["optimizer"]["name"] == "adamw" != load_config("mine.yaml").optimizer.name
    assert (now["average"]["last"], now["model"]["activation"]) == (begun["average"]["last"], "relu")
    assert metric(Path("runs/tiny"), "train/lr")[3] == pytest.approx(0.003 * 3 / 500)
