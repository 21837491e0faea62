"""A model in CTranslate2 at each precision: BLEU, size and speed, beside our own decoding.

python benchmarks/int8.py MODEL SOURCES REFERENCES
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import ctranslate2
import sentencepiece

from manyheads import Translator
from manyheads.backends.choice import core_count
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.score import ScoreConfig
from manyheads.data.corpora.text import read_lines
from manyheads.interop.export import export
from manyheads.metrics.base import measure


def main(model: Path, sources: Path, references: Path) -> None:
    lines = list(read_lines(sources))
    wanted = list(read_lines(references))
    lang = ModelFolder.find(model).card.target_lang or ""
    ours = Translator(model, beam=1).translate(lines, as_is=True)
    with tempfile.TemporaryDirectory() as scratch:
        for precision in ("fp32", "fp16", "int8"):
            export(model, "ctranslate2", folder := Path(scratch, precision), precision)
            pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
            theirs = ctranslate2.Translator(str(folder), intra_threads=core_count())
            seconds = []
            for beam in (1, 4, 4, 4):
                start = time.perf_counter()
                results = theirs.translate_batch(pieces.encode(lines, out_type=str), beam_size=beam, max_batch_size=32)
                found = [" ".join(pieces.decode(result.hypotheses[0]).split()) for result in results]
                seconds.append(time.perf_counter() - start)
                if beam == 1:
                    same = sum(a == b for a, b in zip(found, ours, strict=True))
            bleu = measure(["bleu"], found, [wanted], lang, ScoreConfig())["bleu"]
            speed = len(lines) / statistics.median(seconds[1:])
            print(
                f"{precision}: {(folder / 'model.bin').stat().st_size / 1e6:.1f} MB; at beam 4, "
                f"BLEU {bleu:.2f} and {speed:.0f} "
                f"sentences/s; {same} of {len(lines)} greedy translations are ours"
            )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
