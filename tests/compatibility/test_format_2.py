"""The models, runs and data that the second release stored, as its own code made them: see tests/fixtures/make.sh."""

import json
import zlib
from pathlib import Path

import pytest
from support.harness import copy_of_release, manyheads, metric

STOPPED_AT = {"dense": 100, "experts": 100, "muon": 100, "lora": 20, "phases": 100, "tuned": 20}


@pytest.fixture(autouse=True)
def _release(tmp_path):
    copy_of_release("format-2", tmp_path)


def data_files():
    return {path: path.read_bytes() for path in Path().glob("**/data*/*")}


def name_phase_data_as_if_made_here():
    """Rename the second data folder of `phases`, which the release named by the full paths of its corpus."""
    corpus = {"source": str(Path.cwd() / "later.en"), "target": str(Path.cwd() / "later.de")}
    checksum = zlib.crc32(json.dumps(corpus, separators=(",", ":"), ensure_ascii=False).encode())
    (folder,) = Path("runs/phases").glob("data-*")
    folder.rename(f"runs/phases/data-{checksum:08x}")


def assert_resumes_on_its_curve(name):
    step = STOPPED_AT[name]
    log = manyheads("train", f"{name}.yaml", f"train.steps={step + 5}", "train.log_every=1").err
    assert f"Resuming from step {step}" in log
    rows = [json.loads(line) for line in Path(f"{name}.continued.jsonl").read_text().splitlines()]
    for tag in ("train/tokens", "train/lr", "train/loss", "train/grad_norm", "valid/loss"):
        expected = {row["step"]: row[tag] for row in rows if tag in row}
        assert step + 5 in expected
        assert metric(Path("runs", name), tag) == pytest.approx(expected, rel=1e-4), tag


@pytest.mark.parametrize("model", ["bart", *(f"runs/{name}" for name in STOPPED_AT)])
def test_a_model_gives_the_same_answers(model):
    lines = manyheads("translate", model, "--input=test.en", "--n-best=1", "--precision=fp32").out.split("\n")
    stored = Path(f"{Path(model).name}.answers").read_bytes().decode().split("\n")
    for line, expected in zip(lines[:-1], stored[:-1], strict=True):
        cells = line.split("\t")
        wanted = expected.split("\t")
        assert float(cells.pop(1)) == pytest.approx(float(wanted.pop(1)), abs=2e-4)
        assert cells == wanted


@pytest.mark.parametrize("name", STOPPED_AT)
def test_a_run_resumes_on_its_own_data_and_curve(name):
    name_phase_data_as_if_made_here()
    prepared = data_files()
    assert_resumes_on_its_curve(name)
    assert data_files() == prepared


def test_a_run_with_phases_resumes_on_its_curve_after_a_move():
    """Its second data folder is named for another place, so that data is prepared again."""
    assert_resumes_on_its_curve("phases")
