"""Each tutorial as a reader follows it: a block that begins with a file name is saved, and shell blocks are run."""

import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import ROOT, metric

pytestmark = [pytest.mark.e2e, pytest.mark.usefixtures("built_kernels")]


def follow(name, overrides=""):
    Path("docs").symlink_to(ROOT / "docs")
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = ""
    for kind, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", Path(f"docs/tutorials/{name}.md").read_text()):
        if kind != "sh":
            Path(re.match(r"# (\S+)\n", text)[1]).write_text(text)
            continue
        if "curl " in text:  # the test has laid those files out
            continue
        text = re.sub(r"(?m)^manyheads run .*", rf"\g<0> {overrides}", text)
        done = subprocess.run(["bash", "-eo", "pipefail", "-c", text], env=variables, capture_output=True, text=True)
        if "cannot be fetched from the hub" in done.stderr:
            pytest.skip(done.stderr)
        assert done.returncode == 0, done.stderr
        printed += done.stdout
    print(printed)
    return printed


@pytest.mark.slow
def test_fine_tuning(public_data):
    for lang in ("en", "de"):
        files = {part: f"multi30k/{part}" for part in ("train", "val", "test_2016_flickr")}
        for name, source in (files | {"news": "newstest/newstest2014.en-de"}).items():
            Path(f"{name}.{lang}").write_bytes(gzip.decompress((public_data / f"{source}.{lang}.gz").read_bytes()))
    assert "greedy translations are ours" in follow("fine-tuning")
    before, after = (json.loads(Path(folder, "scores.json").read_text()) for folder in ("before", "runs/captions"))
    losses = metric(Path("runs/captions"), "valid/loss")  # BLEU on so few sentences moves by a point with the rounding
    assert losses[60] < losses[0] and after["captions"]["bleu"] != before["captions"]["bleu"]
    assert min(after["news"]["bleu"], before["news"]["bleu"]) > 15


@pytest.mark.hub
def test_language_model(public_data):
    """Its two runs are cut to a few steps, and its test set to a few lines."""
    for lang in ("en", "de"):
        for part in ("train", "test_2016_flickr"):
            lines = gzip.decompress((public_data / f"multi30k/{part}.{lang}.gz").read_bytes()).split(b"\n")
            Path(f"{part}.{lang}").write_bytes(b"\n".join(lines[: 200 if part == "train" else 4]))
    printed = follow("language-model", "train.steps=3 optimizer.warmup_steps=2 decode.max_extra_tokens=5")
    assert "is Paris" in printed and printed.count("BLEU") == 2 and "greedy translations are ours" in printed


def test_your_corpus():
    printed = follow("your-corpus")
    assert min(map(float, re.findall(r"BLEU ([\d.]+)", printed))) > 70
    assert "Served: ['Der Hund sieht eine kleine Katze.']" in printed


def test_your_layer():
    printed = follow("your-layer")
    assert "matches one process" in printed
    assert 0 < float(re.search(r"Imbalance: (\S+)", printed)[1]) < 0.25
    assert printed.splitlines()[-1].endswith(".")
