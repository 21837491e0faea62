"""How much faster a language model decodes once `adapt` has made an encoder-decoder of it.

python benchmarks/two_stacks.py DECODER_RUN ADAPTED_RUN SOURCES

The runs are the two of the tutorial. Both write as many tokens, so that the ratio does not depend on what they say.
"""

import sys
import time
from itertools import islice
from pathlib import Path
from statistics import median

import manyheads
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.text import read_lines

SENTENCES = 64
TOKENS = 27  # the mean of Multi30k's German captions
ROUNDS = 3


def seconds(translator: manyheads.Translator, lines: list[str]) -> float:
    start = time.perf_counter()
    translator.translate(lines, as_is=True, min_tokens=TOKENS, max_tokens=TOKENS)
    return time.perf_counter() - start


def main(decoder: Path, adapted: Path, sources: Path) -> None:
    lines = list(islice(read_lines(Input(sources), None), SENTENCES))
    translators = [manyheads.Translator(run, beam=4) for run in (decoder, adapted)]
    rounds = [[seconds(translator, lines) for translator in translators] for _ in range(ROUNDS + 1)][1:]
    for name, times in zip(("The decoder", "The encoder-decoder"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: {SENTENCES / median(times):.1f} sentences a second")
    print(f"Ratio: {median(one / other for one, other in rounds):.2f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]))
