"""`750m` for real, on one machine with 24 GiB: train split over ranks, resume on another layout, and average.

python benchmarks/large.py CORPUS

CORPUS.en.gz and CORPUS.de.gz must be large enough for 32,000 pieces. It needs 25 GB of disk. The larger sizes are
rehearsed first.
"""

import os
import subprocess
import sys
import tempfile
import time

REHEARSALS = {
    "3b": "tensor=2 pipeline=4 data=4",
    "11b": "tensor=4 pipeline=4 data=8",
    "100b": "tensor=8 pipeline=16 data=8",
}
SMALL_STEPS = """
train.batch_tokens=256 train.micro_batch_tokens=256 data.max_length=64 train.log_every=1 train.checkpoint_every=0
optimizer.warmup_steps=30 parallel.data=1
"""


def manyheads(*arguments: str) -> None:
    print("$ manyheads", *arguments, flush=True)
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "manyheads", *arguments]).pid, 0)
    if status:
        sys.exit("failed")
    print(
        f"{time.perf_counter() - start:.0f} s; the largest process held {usage.ru_maxrss / 2**20:.2f} GiB\n", flush=True
    )


def main(corpus: str) -> None:
    for name, layout in REHEARSALS.items():
        manyheads("rehearse", name, *(f"parallel.{word}" for word in layout.split()))
    with tempfile.TemporaryDirectory() as run:
        settings = ["data.source_lang=en", "data.target_lang=de", *SMALL_STEPS.split(), f"run_dir={run}"]
        settings += ["optimizer=adamw", "data.vocab_type=bpe"]  # Muon would take minutes a step on a CPU
        settings += [f"data.train.0.source={corpus}.en.gz", f"data.train.0.target={corpus}.de.gz"]
        manyheads(
            "train",
            "750m",
            *settings,
            "train.steps=3",
            "train.checkpoint_every=3",
            "parallel.tensor=2",
            "parallel.pipeline=2",
        )
        manyheads("train", "750m", *settings, "train.steps=5", "parallel.data=2", "parallel.zero=3")
        manyheads("average", run, "--last", "2")


if __name__ == "__main__":
    main(*sys.argv[1:])
