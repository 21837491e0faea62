"""Runs the command line in a forked process, which is real but need not import torch and DeepSpeed again."""

import gc
import io
import json
import multiprocessing
import os
import shutil
import signal
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil

from manyheads.checkpoint.tensors import TensorReader
from manyheads.cli import main
from manyheads.data import shards
from manyheads.data.manifest import Manifest
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from support.toy import as_pairs

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    code: int
    out: str
    err: str


class Command:
    """`before` runs in the new process first, to patch what the command and its ranks will use."""

    def __init__(self, *arguments, stdin=b"", before=None):
        self._files = [tempfile.TemporaryFile() for _ in range(3)]  # noqa: SIM115
        self._files[0].write(stdin.encode() if isinstance(stdin, str) else stdin)
        self._files[0].seek(0)
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(arguments, before))
        self._process.start()
        self.pid = self._process.pid

    def _run(self, arguments, before):
        gc.freeze()
        os.setsid()
        for descriptor, file in enumerate(self._files):
            os.dup2(file.fileno(), descriptor)
        sys.stdin, sys.stdout, sys.stderr = (
            os.fdopen(descriptor, mode, encoding="utf-8", closefd=False, buffering=1)
            for descriptor, mode in enumerate("rww")
        )
        if before:
            before()
        main([str(argument) for argument in arguments], prog_name="manyheads")

    @property
    def ranks(self):
        return sorted(psutil.Process(self.pid).children(), key=lambda child: (child.create_time(), child.pid))

    @property
    def is_running(self):
        return self._process.is_alive()

    def signal_all(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def finish(self, seconds=240):
        deadline = time.monotonic() + seconds
        while self.is_running and time.monotonic() < deadline:
            self._process.join(0.02)  # in turns, since a join also waits for ranks that outlive the command
        if self.is_running:
            self.signal_all(signal.SIGKILL)
        self._process.join()
        out, err = (os.pread(file.fileno(), 1 << 24, 0).decode(errors="replace") for file in self._files[1:])
        for file in self._files:
            file.close()
        return Outcome(self._process.exitcode, out, err)


def manyheads(*arguments, **options):
    outcome = Command(*arguments, **options).finish()
    assert outcome.code == 0, outcome.err
    return outcome


def refused(*arguments, **options):
    """The message of a command that must end as a user's mistake does."""
    outcome = Command(*arguments, **options).finish()
    assert outcome.code == 2, outcome.err
    assert "Traceback" not in outcome.err
    assert outcome.err.count("error: ") == 1, outcome.err
    return outcome.err.partition("error: ")[2]


def without_slurm():
    os.environ["PATH"] = "/absent"


def wait_until(condition, seconds=240, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return value


def metric(run, tag):
    """By step. A line that is still being written is left out."""
    path = run / "metrics.jsonl"
    rows = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    values = [(row["step"], row[tag]) for row in rows if tag in row]
    assert len(values) == len(dict(values)), f"{tag} is logged twice for a step"
    return dict(values)


def steps_done(run):
    return max(metric(run, "train/loss"), default=0)


def checkpoints(run):
    return sorted(path for path in run.glob("checkpoints/step-*") if not path.suffix)


def saved_steps(run):
    return [int(path.name[5:]) for path in checkpoints(run)]


def tensors(folder, kind="weights"):
    reader = TensorReader(folder, kind)
    return {name: reader.read(name).reshape(stored.shape) for name, stored in reader.index.tensors.items()}


def assert_same_state(run, other):
    """The newest checkpoints' weights and moments, bit for bit."""
    assert saved_steps(run)[-1] == saved_steps(other)[-1]
    for kind in ("weights", "optimizer"):
        np.testing.assert_equal(tensors(checkpoints(run)[-1], kind), tensors(checkpoints(other)[-1], kind))


def assert_weights_are_close(run, reference):
    expected = tensors(checkpoints(reference)[-1])
    for name, values in tensors(checkpoints(run)[-1]).items():
        assert np.linalg.norm(values - expected[name]) < 1e-3 * np.linalg.norm(values), name


def assert_follows(run, reference, loss=1e-4, grad_norm=1e-3):
    """The same sentences at each step, and the same losses and gradient norms to a relative tolerance."""
    assert metric(run, "train/tokens") == metric(reference, "train/tokens")
    for tag, tolerance in {"train/loss": loss, "valid/loss": loss, "train/grad_norm": grad_norm}.items():
        found = metric(run, tag)
        expected = metric(reference, tag)
        steps = [step for step in expected if expected[step] is not None]
        assert steps
        np.testing.assert_allclose(
            [found[step] for step in steps], [expected[step] for step in steps], tolerance, err_msg=tag
        )


def copy_of_release(name, folder):
    """A project as a released version left it."""
    shutil.copytree(ROOT / "tests/fixtures" / name, folder, dirs_exist_ok=True)
    for path in folder.rglob("*.yaml"):
        path.write_text(path.read_text().replace("/project", str(folder)))


def flip_a_bit(path, where=0.5):
    content = bytearray(path.read_bytes())
    content[int(len(content) * where)] ^= 1
    path.write_bytes(content)


def write_pairs(stem, pairs):
    for suffix, lines in zip((".en", ".de"), zip(*pairs, strict=True), strict=True):
        stem.with_suffix(suffix).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def at_step(action):
    """A `before` that calls `action(trainer, step)` on each rank ahead of each update of real data."""

    def before():
        from manyheads.training.trainer import Trainer

        update = Trainer.update

        def patched(trainer, step):
            if step.next_position:
                action(trainer, step)
            return update(trainer, step)

        Trainer.update = patched

    return before


def term_at(number):
    """A `before` that sends TERM to the last rank alone during step `number`."""

    def action(trainer, step):
        if step.number == number and trainer.grid.world.rank == trainer.grid.world.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    return at_step(action)


def layout(text):
    """`tensor=2 zero=3 train.steps=4` as overrides; a key with no section is one of `parallel`."""
    return tuple(word if "." in word.partition("=")[0] else f"parallel.{word}" for word in text.split())


def pairs_in(stem):
    return list(zip(*(Path(f"{stem}.{lang}").read_text().splitlines() for lang in ("en", "de")), strict=True))


def stored_pairs(folder=Path("data")):
    tokenizer = SentencePiece(folder / "tokenizer.model")
    blocks = [shards.read_block(folder, shard.name, b) for shard in Manifest.of(folder).shards for b in shard.blocks]
    return [tuple(map(tokenizer.decode, pair)) for block in blocks for pair in as_pairs(block)]


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in Path(folder).glob(pattern)}


def small_blocks():
    shards.BLOCK_EXAMPLES = 20
    shards.SHARD_BLOCKS = 4


def tar(files):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()


@contextmanager
def serving(handler):
    """A real HTTP server on loopback."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def everything_in(folder):
    """The content and the permissions of each file, by its path within the folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): (path.read_bytes(), path.stat().st_mode) for path in files}


def scores_in(folder):
    return json.loads(Path(folder, "scores.json").read_text())


def plan(*arguments):
    return json.loads(manyheads("plan", *arguments, "--json").out)
