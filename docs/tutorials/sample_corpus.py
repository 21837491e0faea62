"""Writes a small synthetic English-German corpus for the tutorials: train, valid and test, as .en and .de files."""

from pathlib import Path

from manyheads.data.corpora.synthetic import synthetic_corpus

for split, pairs in synthetic_corpus().items():
    kept = pairs if split == "train" else pairs[:50]
    for lang, lines in zip(("en", "de"), zip(*kept, strict=True), strict=True):
        Path(f"{split}.{lang}").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
