"""The alignment error rate on the Kyoto corpus's hand-made alignments: eflomal's, and that of a model trained here.

python benchmarks/alignment.py KYOTO_FOLDER WORK_FOLDER [KEY=VALUE ...]

eflomal aligns the training pairs together with the test's, as it must. The model is trained on its links, and never
sees the test's sentences. What is done already in WORK_FOLDER is not done again.
"""

import shutil
import subprocess
import sys
from itertools import islice, product
from pathlib import Path

from peer_runner import python_of

from manyheads.data.corpora.text import read_lines
from manyheads.data.links import as_text, links_in

HERE = Path(__file__).parent
TRAINING_PAIRS = 200_000


def grown_diagonally(forward: set, reverse: set) -> set:
    """Return the links of both directions, grown by those of either that adjoin one and have a word that is free."""
    links = forward & reverse
    has_grown = True
    while has_grown:
        has_grown = False
        for source, target in sorted((forward | reverse) - links):
            is_free = all(source != other for other, _ in links) or all(target != other for _, other in links)
            neighbours = product(range(source - 1, source + 2), range(target - 1, target + 2))
            if is_free and not links.isdisjoint(neighbours):
                links.add((source, target))
                has_grown = True
    return links


def error_rate(found: list[set], right: list[set]) -> float:
    """Return the alignment error rate in per cent, where every right link is a sure one."""
    shared = sum(len(one & other) for one, other in zip(found, right, strict=True))
    return 100 - 200 * shared / (sum(map(len, found)) + sum(map(len, right)))


def links_of(path: Path) -> list[set]:
    return [set(links_in(line)) for line in read_lines(path)]


def align_with_eflomal(kyoto: Path, work: Path) -> None:
    script = HERE / "peers" / "eflomal_align.py"
    subprocess.run([python_of("eflomal"), script, kyoto, work, str(TRAINING_PAIRS)], check=True)
    grown = map(grown_diagonally, links_of(work / "forward"), links_of(work / "reverse"))
    for part in ("gold", "valid", "train"):
        count = len(list(read_lines(work / f"{part}.en")))
        (work / f"{part}.links").write_text("".join(f"{as_text(sorted(links))}\n" for links in islice(grown, count)))


def main(kyoto: Path, work: Path, overrides: list[str]) -> None:
    work.mkdir(parents=True, exist_ok=True)
    if not (work / "train.links").exists():
        align_with_eflomal(kyoto, work)
    config = shutil.copy(HERE / "alignment.yaml", work)
    run = work / "-".join(["run", *overrides])
    command = [sys.executable, "-m", "manyheads"]
    subprocess.run([*command, "train", config, f"run_dir={run}", *overrides], check=True)
    sides = ["--source", work / "gold.ja", "--target", work / "gold.en"]
    subprocess.run([*command, "align", run, *sides, "--output", work / "ours"], check=True)

    rows = [line.split("\t") for line in read_lines(kyoto / "alignments.tsv.gz")][1:]
    right = [{(source - 1, target - 1) for source, target in links_in(row[2])} for row in rows]
    forward, reverse = (links_of(work / name)[: len(right)] for name in ("forward", "reverse"))
    systems = {
        "eflomal, forward": forward,
        "eflomal, reverse": reverse,
        "eflomal, intersection": list(map(set.intersection, forward, reverse)),
        "eflomal, grow-diag": links_of(work / "gold.links"),
        "manyheads": links_of(work / "ours"),
    }
    for name, found in systems.items():
        print(f"{name:<24}{error_rate(found, right):.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute(), sys.argv[3:])
