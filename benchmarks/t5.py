"""Imported t5-small against transformers on newstest2014, English to German.

python benchmarks/t5.py SOURCES REFERENCES WORK_FOLDER

Translations are kept in the folder, so a second call does only what is missing.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from manyheads.config.score import ScoreConfig
from manyheads.data.corpora.text import read_lines
from manyheads.metrics.base import describe_scores, measure

NAME = "google-t5/t5-small"
PREFIX = "translate English to German:"
BEAM = 4
LENGTH_PENALTY = 0.6
BATCH = 32
GREEDY_SENTENCES = 200
SPLIT_SENTENCES = 500


def theirs(lines: list[str], beam: int) -> list[str]:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model = AutoModelForSeq2SeqLM.from_pretrained(NAME)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    order = sorted(range(len(lines)), key=lambda line: -len(lines[line]))
    found = {}
    settings = {"num_beams": beam, "length_penalty": LENGTH_PENALTY} if beam > 1 else {}
    for start in range(0, len(order), BATCH):
        numbers = order[start : start + BATCH]
        batch = tokenizer([f"{PREFIX} {lines[line]}" for line in numbers], padding=True, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=batch.input_ids.shape[1] + 50, **settings)
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        found |= dict(zip(numbers, texts, strict=True))
    return [" ".join(found[line].split()) for line in range(len(lines))]


def ours(model: Path, lines: list[str], beam: int, *flags: str) -> list[str]:
    command = [sys.executable, "-m", "manyheads"]
    if not model.exists():
        subprocess.run([*command, "import", NAME, "--output", model], check=True)
    model.with_name("input").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    flags += (f"--input={model.with_name('input')}", f"--prefix={PREFIX}", f"--beam={beam}", f"--batch-size={BATCH}")
    output = subprocess.run(
        [*command, "translate", model, "--as-is", *flags], stdout=subprocess.PIPE, check=True
    ).stdout
    return output.decode().split("\n")[:-1]


def kept(path: Path, translate: Callable[[], list[str]]) -> list[str]:
    if not path.exists():
        start = time.perf_counter()
        path.write_text("".join(f"{line}\n" for line in translate()), encoding="utf-8")
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
    return list(read_lines(path))


def same(one: list[str], other: list[str]) -> str:
    return f"{sum(a == b for a, b in zip(one, other, strict=True))} of {len(one)} lines are the same"


def scores(found: list[str], wanted: list[str]) -> str:
    names = ("bleu", "chrf")
    return describe_scores(measure(names, found, [wanted], "de", ScoreConfig()), names)


def main(sources: Path, references: Path, work: Path) -> None:
    lines = list(read_lines(sources))
    wanted = list(read_lines(references))
    model = work / "t5-small"
    work.mkdir(exist_ok=True)
    their_beam = kept(work / "transformers-beam", partial(theirs, lines, BEAM))
    their_greedy = kept(work / "transformers-greedy", partial(theirs, lines[:GREEDY_SENTENCES], 1))
    print("transformers\n" + scores(their_beam, wanted), flush=True)
    print("Greedy:", same(their_greedy, kept(work / "greedy", partial(ours, model, lines[:GREEDY_SENTENCES], 1))))
    beam = kept(work / "beam", partial(ours, model, lines, BEAM))
    print("manyheads\n" + scores(beam, wanted))
    print("Against transformers:", same(beam, their_beam))
    split = kept(work / "split", partial(ours, model, lines[:SPLIT_SENTENCES], BEAM, "--tensor=2"))
    print("Split over two ranks:", same(beam[:SPLIT_SENTENCES], split))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
