"""Cut the Kyoto corpus into words as its alignments are cut, and align it with eflomal in both directions.

python eflomal_align.py KYOTO_FOLDER OUTPUT_FOLDER TRAINING_PAIRS
"""

import gzip
import lzma
import random
import sys
from pathlib import Path

import eflomal
import fugashi
from sacremoses import MosesTokenizer

MOST_WORDS = 50


def in_words(path):
    japanese = fugashi.Tagger("-Owakati")
    english = MosesTokenizer("en")
    with lzma.open(path, "rt", newline="\n") as file:
        for line in list(file)[1:]:
            _, ja, en = line.rstrip("\n").split("\t")
            sides = [japanese.parse(ja).split(), " ".join(english.tokenize(en.lower(), escape=False)).split()]
            if all(0 < len(words) <= MOST_WORDS for words in sides):
                yield [" ".join(words) for words in sides]


def main(kyoto, output, training_pairs):
    with gzip.open(kyoto / "alignments.tsv.gz", "rt") as file:
        gold = [line.split("\t")[:2] for line in list(file)[1:]]
    train = list(in_words(kyoto / "train.tsv.xz"))
    random.Random(1).shuffle(train)
    parts = {"gold": gold, "valid": list(in_words(kyoto / "valid.tsv.xz")), "train": train[:training_pairs]}
    for name, pairs in parts.items():
        for side, lang in enumerate(("ja", "en")):
            (output / f"{name}.{lang}").write_text("".join(f"{pair[side]}\n" for pair in pairs))
    sources, targets = zip(*(pair for pairs in parts.values() for pair in pairs), strict=True)
    links = {"links_filename_fwd": str(output / "forward"), "links_filename_rev": str(output / "reverse")}
    eflomal.Aligner().align(list(sources), list(targets), **links)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
