"""COMET, and other metrics that take long."""

import faulthandler
import json
import sys
import time
from pathlib import Path

import pytest
from support.harness import manyheads, refused, wait_until
from torch.distributed import HashStore

from manyheads.parallel import watchdog


def scored(*arguments, command="score", lang="de"):
    return json.loads(manyheads(command, *arguments, "--lang", lang, "--json").out)


STAND_IN_FOR_COMET = """
import argparse, json
parser = argparse.ArgumentParser()
for name in ("sources", "translations", "references", "model", "gpus", "to_json"):
    parser.add_argument(f"--{name}")
parser.add_argument("--quiet", action="store_true")
given = parser.parse_args()
rows = zip(*(open(path).read().splitlines() for path in (given.sources, given.translations, given.references)))
scores = [{"COMET": len(src) / 10 * (mt == ref)} for src, mt, ref in rows]
json.dump({given.translations: scores}, open(given.to_json, "w"))
"""


def test_comet_gets_the_three_sides_and_wrong_languages_are_counted(monkeypatch):
    german = "Der Hund läuft über die grüne Wiese."
    french = "Le chien court dans le jardin de la maison."
    for name, text in {"src": "abcd\nabcdef\n", "hyp": f"{german}\n{french}\n", "ref": f"{german}\n" * 2}.items():
        Path(name).write_text(text)
    files = ("--hyp=hyp", "--ref=ref", "--metric=wrong_language", "--metric=comet")
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert "unbabel-comet 'setuptools<81'" in refused("score", *files, "--lang=de")
    Path("comet-score").write_text(f"#!{sys.executable}{STAND_IN_FOR_COMET}")
    Path("comet-score").chmod(0o755)
    assert "--source" in refused("score", *files, "--lang=de")
    found = scored(*files, "--source=src")
    assert (found["comet"], found["wrong_language"]) == (pytest.approx(20), 50)


def test_comet_is_tried_before_the_queue_and_is_not_taken_for_a_hang(small):
    Path("comet-score").write_text("#!/bin/sh\necho No module named pkg_resources >&2; exit 1")
    Path("comet-score").chmod(0o755)
    comet = f"score.metrics={{name: comet, command: {Path('comet-score').absolute()}}}"
    message = refused("submit", small, comet, "--cluster=cpu", "parallel.data=auto")
    assert "pkg_resources" in message and "setuptools<81" in message


def test_the_watchdog_waits_for_a_slow_metric_but_not_for_ever():
    hangs = []
    with watchdog.watching(HashStore(), 0, 1, 0.25, hangs.append):
        with watchdog.patiently():
            time.sleep(1.5)
            assert not hangs
        wait_until(lambda: hangs)
        faulthandler.cancel_dump_traceback_later()
