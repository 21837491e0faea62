"""The Python interface, from a script that is no module, as a notebook's cells are not."""

import shutil
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.harness import assert_follows, saved_steps, steps_done, wait_until

import manyheads

pytestmark = [pytest.mark.e2e, pytest.mark.usefixtures("built_kernels")]

CELLS = """
import csv, io, logging, os, signal, sys, warnings, contextlib
import torch, manyheads
from manyheads import Dense, Settings, Translator, run

class Scaled(Dense):
    class Settings(Settings):
        scale: float = 1

    def forward(self, x, tokens):
        tokens.log("scale", x.new_full(x.shape[:1], self.settings.scale))
        return super().forward(x, tokens) * self.settings.scale

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    flags = torch.backends.cuda.cudnn_sdp_enabled(), torch.get_num_threads(), torch.get_default_dtype()
    loggers = [(log.level, list(log.handlers)) for log in map(logging.getLogger, ("", "manyheads"))]
    python = dict(os.environ), list(sys.path), list(warnings.filters), csv.field_size_limit(), handlers, loggers
    return python, flags, torch.get_rng_state().tolist(), torch.distributed.is_initialized(), "deepspeed" in sys.modules

(torch.ones(500, 500, requires_grad=True) @ torch.ones(500, 500)).sum().backward()  # it has used its threads
before, mine = state(), {"model": {"feed_forward": {"name": Scaled}}}
with contextlib.redirect_stderr(io.StringIO()) as shown:
    first = manyheads.train(sys.argv[1], **mine, train={"steps": 2}, parallel={"tensor": 2})
second = manyheads.run(sys.argv[1], **mine, **{"train.steps": 6})
assert "step 2/2" in shown.getvalue()
assert (first.step, first.scores, second.step, second.model.name) == (2, {}, 6, "model")
assert [round(row["scale/decoder.01"], 5) for row in second.metrics] == [1] * 6
model = manyheads.load(second, precision="fp32")
sources = open(sys.argv[2]).read().splitlines()
assert model.translate(sources, True) == open(second.folder / "translations/held-out.txt").read().splitlines()
assert second.scores["held-out"]["sentences"] == 30
after = state()
assert after == before, [pair for pair in zip([*before[0], *before[1:]], [*after[0], *after[1:]]) if pair[0] != pair[1]]
"""


def test_a_class_from_a_cell_trains_resumes_and_loads_and_the_process_is_left_as_it_was(small, unbroken, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    done = subprocess.run(
        [sys.executable, "-c", CELLS, small, small.parent / "test.en"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_follows(Path("runs/small"), unbroken("train.steps=6", "train.precision=fp32"))


def test_evaluate_returns_the_scores_and_mistakes_are_raised(trained, small):
    run = shutil.copytree(trained, "run")
    scores = manyheads.evaluate(run, decode={"beam": 1}, score={"ter": True})["held-out"]
    assert scores["decode"]["beam"] == 1 and scores["ter"] < 70 and scores["bleu"] > 15
    with pytest.raises(manyheads.UserError, match=r"did you mean train\.steps"):
        manyheads.train({"extends": str(small)}, train={"stepz": 1})
    with pytest.raises(manyheads.UserError, match="does not divide"):  # from the process that would train
        manyheads.train(small, parallel={"tensor": 3})
    with pytest.raises(manyheads.UserError, match="not a model folder"):
        manyheads.load("absent")
    assert manyheads.__version__ == version("manyheads")


def test_an_interrupt_saves_and_is_raised(small):
    endless = {"steps": 10**6, "checkpoint_every": 0, "validate_every": 0}
    listen = "signal.signal(signal.SIGINT, signal.default_int_handler)"  # a background job inherits ignoring it
    script = f"import manyheads, signal, sys; {listen}; manyheads.train(sys.argv[1], train={endless})"
    with subprocess.Popen([sys.executable, "-c", script, small], stderr=Path("err").open("w")) as process:
        try:
            wait_until(lambda: steps_done(Path("runs/small")) or process.poll() is not None)
            process.send_signal(signal.SIGINT)
            process.wait(120)
        finally:
            process.kill()
    assert "KeyboardInterrupt" in Path("err").read_text()
    assert saved_steps(Path("runs/small")) == [steps_done(Path("runs/small"))]
