"""Decoding on a CPU against CTranslate2 in int8, what int8 costs in BLEU, and the wait for one line.

python benchmarks/decoding.py [--rounds 3] SOURCES REFERENCES WORK_FOLDER [t5 base bleu one-line]

The files are English and German. t5-small comes from the Hugging Face hub, and the folder keeps its import. Both
decoders get the same ids and a beam of 4. The untrained `base` writes 20 tokens for each of its random sources.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import ours
from peer_runner import run_peer
from speed import Runners, config_of, on_ranks, report

from manyheads.backends.choice import core_count
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.decode import DecodeConfig
from manyheads.config.score import ScoreConfig
from manyheads.data.corpora.text import read_lines
from manyheads.metrics.base import measure
from manyheads.ranks.layout import Layout

COMMAND = [sys.executable, "-m", "manyheads"]
PREFIX = "translate English to German:"
SENTENCES = 256
BASE_LENGTH = 20


def t5_small(work: Path) -> Path:
    model = work / "t5-small"
    if not model.exists():
        subprocess.run([*COMMAND, "import", "google-t5/t5-small", "--output", model, "--prefix", PREFIX], check=True)
    return model


def untrained_base(work: Path) -> Path:
    config = config_of("base", work, "multi30k")
    on_ranks(partial(ours.saving, config), Layout())
    return config.run_dir


def decoders(model: Path, sources: list[list[int]], decode: DecodeConfig, their_settings: dict) -> Runners:
    exported = model.with_name(f"{model.name}-int8")
    sources_file = model.with_name("sources.json")
    if not exported.exists():
        export = ["export", model, "--format=ctranslate2", "--precision=int8", "--output", exported]
        subprocess.run([*COMMAND, *export], check=True)
    tokenizer = ModelFolder.find(model).tokenizer()
    their_ids = {piece: id_ for id_, piece in enumerate(json.loads((exported / "shared_vocabulary.json").read_text()))}
    sources_file.write_text(json.dumps([[their_ids[piece] for piece in tokenizer.pieces(ids)] for ids in sources]))
    cores = core_count()

    def own(precision: str, ranks: int, _: int) -> dict[str, float]:
        return on_ranks(partial(ours.decoding, model, sources, decode, precision), Layout(data=ranks))

    def theirs(workers: int, batch: int, _: int) -> dict[str, float]:
        settings = {"beam_size": decode.beam, "length_penalty": decode.length_penalty, "max_batch_size": batch}
        job = {"folder": str(exported), "sources": str(sources_file), "workers": workers, "cores": cores}
        return run_peer("ctranslate2", "decode.py", job | {"settings": settings | their_settings})

    return {
        "manyheads, int8, a rank a core": partial(own, "int8", cores),  # as for a long file
        "manyheads, auto, a rank a core": partial(own, "auto", cores),
        "CTranslate2, a worker a core, batches of 32": partial(theirs, cores, 32),
        "CTranslate2, a worker a core, batches of 16": partial(theirs, cores, 16),
    }


def compare_bleu(model: Path, sources: Path, references: Path) -> None:
    for precision in ("fp32", "int8"):
        flags = ["--input", sources, "--as-is", "--precision", precision]
        output = subprocess.run([*COMMAND, "translate", model, *flags], stdout=subprocess.PIPE, check=True).stdout
        lines = output.decode().split("\n")[:-1]
        scores = measure(["bleu"], lines, [list(read_lines(references))], "de", ScoreConfig())
        print(f"{precision}: BLEU {scores['bleu']:.2f} on {len(lines):,} sentences", flush=True)


def time_one_line(model: Path, rounds: int) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def seconds(*command: object) -> float:
        start = time.perf_counter()
        line = b"A dog runs across the beach.\n"
        subprocess.run([*map(str, command)], input=line, stdout=subprocess.DEVNULL, env=variables, check=True)
        return time.perf_counter() - start

    pairs = [
        (seconds(*COMMAND, "translate", model), seconds(sys.executable, "-c", "import torch"))
        for _ in range(1 + rounds)
    ]
    pairs = pairs[1:]  # the first fills the caches
    ours_median, torch_median = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(one_line / import_torch for one_line, import_torch in pairs)
    print(f"One line takes {ours_median:.2f} s, and `import torch` {torch_median:.2f} s: {ratio:.2f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    for name in ("sources", "references", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("cases", nargs="*", default=["t5", "base", "bleu", "one-line"])
    options = parser.parse_args()
    work = options.work.absolute()
    work.mkdir(exist_ok=True)
    for case in options.cases:
        print(f"\n== {case}", flush=True)
        if case == "t5":
            folder = ModelFolder.find(t5_small(work))
            lines = [f"{PREFIX} {line}" for line in read_lines(options.sources)][:SENTENCES]
            report(decoders(folder.path, folder.tokenizer().encode(lines), folder.card.decode, {}), options.rounds)
        elif case == "base":
            sources = np.random.default_rng(0).integers(300, 8000, (SENTENCES, BASE_LENGTH)).tolist()
            decode = DecodeConfig(min_tokens=BASE_LENGTH, max_tokens=BASE_LENGTH)
            lengths = {"min_decoding_length": BASE_LENGTH, "max_decoding_length": BASE_LENGTH}
            report(decoders(untrained_base(work), sources, decode, lengths), options.rounds)
        elif case == "bleu":
            compare_bleu(t5_small(work), options.sources, options.references)
        elif case == "one-line":
            time_one_line(t5_small(work), options.rounds)
        else:
            parser.error(f"{case} is not a case")


if __name__ == "__main__":
    main()
