"""A config that gives only its data and `train.minutes`."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from sentencepiece import SentencePieceProcessor
from support.harness import (
    assert_follows,
    at_step,
    manyheads,
    plan,
    refused,
    steps_done,
    without_slurm,
    write_pairs,
)

from manyheads import api
from manyheads.checkpoint.run_config import load_run_config
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.data.corpora.synthetic import synthetic_corpus
from manyheads.data.manifest import Manifest
from manyheads.fitting import machine
from manyheads.fitting.fitter import Fitter
from manyheads.fitting.machine import Machine

RUN = Path("runs/timed")
DATA = {"source_lang": "en", "target_lang": "de", "train": [{"source": "train.en", "target": "train.de"}]}


@pytest.fixture
def timed():
    write_pairs(Path("train"), synthetic_corpus()["train"][:3000])
    Path("timed.yaml").write_text(yaml.safe_dump({"data": DATA | {"valid": 30}, "train": {"minutes": 0.02}}))
    return "timed.yaml"


def with_cores(count):
    def before():
        machine.core_count = lambda: count

    return before


def settings(config):
    return config.model_dump(include={"data", "model", "optimizer"}), config.train.batch_tokens


def test_the_choices_are_printed_stored_and_kept_on_another_machine(timed):
    def slow_and_small():
        with_cores(1)()
        at_step(lambda *_: time.sleep(0.1))()

    said = manyheads(
        "train", timed, "parallel.data=1", "train.log_every=1", "train.precision=fp32", before=slow_and_small
    ).err
    recorded = RunFolder(RUN).read_config()
    assert "on 1 CPU core" in said and "3,000 pairs" in said
    printed = dict(word.split("=") for word in said.partition("Fitted to that:\n")[2].splitlines()[0].split())
    assert len(printed) > 10
    for key, value in printed.items():
        section, name = key.split(".")
        assert json.loads(value) == getattr(getattr(recorded, section), name), key

    manyheads("train", RUN / "config.yaml", "run_dir=again", "parallel.data=2", before=with_cores(512))
    assert_follows(Path("again"), RUN)

    steps = steps_done(RUN)
    assert f"train.steps={100 * steps}" in refused("train", timed, "train.minutes=2")
    lengthened = load_run_config(timed, ["train.minutes=0.06"])
    RunFolder(RUN).write_config(lengthened)
    assert "fitted to train.minutes=0.02" in refused("train", timed, "train.minutes=0.1")
    Path(timed).write_text(yaml.safe_dump({"data": DATA | {"valid": 30}, "train": {"steps": steps}}))
    longer = (timed, f"train.steps={steps + 2}")
    said = manyheads("train", *longer, "parallel.tensor=2", "parallel.data=1", before=with_cores(512)).err
    assert f"Resuming from step {steps}" in said and "Fitted" not in said
    assert settings(RunFolder(RUN).read_config()) == settings(recorded)
    large_machine = Fitter(lambda *_: Machine.of_cores(512))
    elsewhere = load_run_config({"data": DATA, "train": {"minutes": 0.02}}, fitter=large_machine)
    assert elsewhere.model != recorded.model
    assert "model.dropout was" in refused("train", *longer, "model.dropout=0.45")


def test_preparing_changes_no_choice_and_prepared_data_keeps_its_vocabulary(timed):
    before = load_run_config(timed)
    manyheads("prepare", timed)
    assert load_run_config(timed) == before

    manyheads("prepare", timed, "data.dir=mine", "data.vocab_type=bpe", "data.vocab_size=555")
    Path("train.en").unlink()
    config = load_run_config(timed, ["data.dir=mine"])
    assert (config.data.vocab_size, config.data.vocab_type.name) == (555, "bpe")


@pytest.mark.quick
def test_the_users_keys_hold_and_the_rest_follow_them(timed):
    config = load_run_config(timed, ["model.d_model=512", "optimizer.lr=0.0001", "train.batch_tokens=999"])
    assert (config.model.d_model, config.model.heads, config.model.d_ff) == (512, 8, 896)
    assert (config.optimizer.lr, config.train.batch_tokens) == (0.0001, 999)
    assert not config.parallel.model_fields_set  # so the planner is free to choose
    assert load_run_config(timed, ["train.steps=77"]).optimizer.name == "muon"


@pytest.mark.quick
def test_a_config_with_a_recipe_or_without_minutes_is_left_alone(timed):
    for values in ({"extends": "base", "train": {"minutes": 5}}, {"train": {"steps": 5}}):
        config = load_run_config(values | {"data": DATA})
        assert (config.model.d_model, config.optimizer.name, config.optimizer.warmup_steps) == (512, "adamw", 4000)


@pytest.mark.quick
def test_a_tasks_own_defaults_hold(timed):
    config = load_run_config(
        {"task": "language_modeling", "data": {"train": [{"path": "train.en"}]}}, ["train.minutes=9"]
    )
    assert config.model.dropout > 0
    assert (config.train.label_smoothing, config.model.encoder_layers, config.data.short_first) == (0, 0, 0)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.minutes=soon", "train.minutes"),
        ("train.minutes=inf", "train.minutes"),
        ("model={encoder_layers: 0, decoder_layers: 0}", "layers"),
        ("data.tokenizer=absent.model", "absent.model"),
        ("model.d_model=wide", "model.d_model"),
        ("model.d_modle=64", "did you mean"),
        ("data.train=[]", "has no text"),
        ("data.train.0.source=absent.en", "there is no file"),
    ],
)
def test_a_mistake_is_named(timed, override, expected):
    assert expected in refused("prepare", timed, override)


@pytest.mark.parametrize("pairs", [12, 300])
def test_the_vocabulary_is_one_that_a_small_corpus_can_fill(timed, public_data, pairs):
    corpora = {
        "synthetic": ("en", "de", {"source": "train.en", "target": "train.de"}),
        "kyoto": ("ja", "en", {"path": str(public_data / "kyoto/valid.tsv.xz")}),
        "tatoeba": ("en", "de", {"path": str(public_data / "tatoeba/tatoeba.en-de.tsv.gz"), "columns": [1, 2]}),
    }
    for name, (source, target, entry) in corpora.items():
        data = {"source_lang": source, "target_lang": target, "train": [entry | {"rows": [1, pairs]}], "max_lost": 1}
        manyheads("prepare", timed, f"data={json.dumps(data)}", f"run_dir={name}")
        assert Manifest.of(Path(name, "data")).vocab_size > 260


def test_submit_and_plan_fit_to_the_cluster_and_not_to_this_machine(timed):
    Path("cluster.yaml").write_text("time_limit: 1-0\ngpus_per_node: 4\ngpu: h100")
    submit = ("submit", timed, "--cluster", "cluster.yaml", "--nodes", 2, "--dry-run")
    said = manyheads(*submit, before=without_slurm).err
    assert "on 8 GPUs" in said and "parallel=auto chose" in said
    assert "more than 3,000 pairs need" in manyheads(*submit, "train.minutes=600", before=without_slurm).err

    sizes = [plan(timed, "train.minutes=600", "--gpus", gpus, "--gpu=h100", "--pairs=2e8") for gpus in (1, 64)]
    assert all(size["layouts"] for size in sizes)
    assert sizes[1]["parameters"] > 3 * sizes[0]["parameters"]

    Path("cluster.yaml").write_text("time_limit: 1-0\ngpus_per_node: 4")
    assert "set gpu or gpu_memory" in refused(*submit, before=without_slurm)


def test_a_sweep_of_minutes_has_one_vocabulary(timed):
    write_pairs(Path("train"), [(f"word{n} and word{n + 1}", f"Wort{n} und Wort{n + 1}") for n in range(30_000)])
    alone = [load_run_config(timed, [f"train.minutes={minutes}"]) for minutes in (0.001, 60)]
    sweep = ("submit", timed, "--cluster=cpu", "--sweep=train.minutes=0.001,60", "--dry-run")
    assert manyheads(*sweep, before=without_slurm).err.count("Fitted to that") == 2
    swept = [RunFolder(folder).read_config() for folder in sorted(RUN.glob("train.minutes=*"))]
    assert alone[0].data.vocab_size != alone[1].data.vocab_size
    assert swept[0].data.vocab_size == swept[1].data.vocab_size
    assert swept[0].model.dropout < swept[1].model.dropout


def test_a_given_tokenizer_counts_with_its_own_size(timed, small):
    tokenizer = load_run_config(small).data_dir / "tokenizer.model"
    pieces = SentencePieceProcessor(str(tokenizer)).vocab_size()
    assert load_run_config(timed, [f"data.tokenizer={tokenizer}"]).data.vocab_size == pieces


@pytest.mark.e2e
@pytest.mark.slow
def test_python_and_torchrun_fit_once_and_the_model_exports(timed):
    pytest.importorskip("ctranslate2")
    run = api.run(timed)
    assert RunFolder(run.folder).read_config().optimizer.name == "muon"
    manyheads("export", run.folder, "--format=ctranslate2", "--output=served")

    launch = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "manyheads")
    done = subprocess.run([sys.executable, *launch, "train", timed, "run_dir=two"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Fitted to that") == 1 and "data 2" in done.stderr
