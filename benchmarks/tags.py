"""How well inline tags come through on Salesforce's online help, and how the time grows with a line and its tags.

python benchmarks/tags.py MODEL XML_TAGS_FILE

It runs whichever manyheads Python finds, so PYTHONPATH can point at another version to compare with.
"""

import json
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import sacrebleu
from lxml import etree

import manyheads
from manyheads.data.corpora.text import read_lines

SENTENCE = "the old man walks with his dog through the park"


def elements_of(line: str) -> dict[tuple[str, int], str]:
    """Return each element's text, by its name and its number among those of that name."""
    counts: Counter = Counter()
    texts = {}
    for element in etree.fromstring(f"<line>{line}</line>").iterdescendants():
        counts[element.tag] += 1
        texts[element.tag, counts[element.tag]] = "".join(element.itertext())
    return texts


def score_tags(translator: manyheads.Translator, path: Path) -> None:
    rows = [row for row in map(json.loads, read_lines(path)) if elements_of(row["en"])]
    faults = defaultdict(int)
    found = []
    wanted = []
    for row, translation in zip(rows, translator.translate(row["en"] for row in rows), strict=True):
        source = elements_of(row["en"])
        try:
            ours = elements_of(translation)
        except etree.XMLSyntaxError:
            faults["not well formed"] += 1
            ours = {}
        faults["with other tags"] += ours.keys() != source.keys()
        faults["with an emptied tag"] += any(source.get(key, "").strip() and not ours[key].strip() for key in ours)
        for key, text in elements_of(row["de"]).items():
            found.append(ours.get(key, ""))
            wanted.append(text)
    print(f"{len(rows)} lines with tags:", ", ".join(f"{count} {fault}" for fault, count in faults.items()))
    mean = fmean(sacrebleu.sentence_chrf(text, [right]).score for text, right in zip(found, wanted, strict=True))
    together = sacrebleu.corpus_chrf(found, [wanted]).score
    print(f"chrF within {len(wanted)} elements: {together:.1f} together, and {mean:.1f} as the mean of each one's")


def time_lines(translator: manyheads.Translator) -> None:
    shapes = {
        "plain": lambda count: " ".join([SENTENCE] * count),
        "one pair of tags": lambda count: f"Today <b>{' '.join([SENTENCE] * count)}</b> again",
        "a pair for 10 words": lambda count: " ".join([SENTENCE.replace("dog", "<b>dog</b>")] * count),
    }
    for name, line_of in shapes.items():
        times = []
        for count in (20, 80, 320):
            start = time.perf_counter()
            translator.translate([line_of(count)])
            times.append(f"{10 * count} words in {time.perf_counter() - start:.2f} s")
            if time.perf_counter() - start > 60:
                break
        print(f"{name:<22}{', '.join(times)}")


if __name__ == "__main__":
    model = manyheads.load(sys.argv[1])
    score_tags(model, Path(sys.argv[2]))
    time_lines(model)
