"""Filters for crawled pairs, and augmentation."""

from pathlib import Path

import pytest
from support.harness import manyheads, pairs_in, stored_pairs, write_pairs

from manyheads.data.prepare.filters import numbers_differ

FILTERS = [f"data.clean.{name}=true" for name in ("language", "script", "numbers")]
NOISE = {
    "numbers": ("The dog sees 15 cats.", "Der Hund sieht 72 Katzen."),
    "script": ("The dog sees an old house.", "Собака видит старый дом."),
    "language": ("The dog sees an old garden.", "Le chien voit un vieux jardin derrière la maison."),
}


def test_each_filter_drops_its_own_noise_and_shows_it(project):
    clean = [
        *pairs_in("train"),
        ("Two dogs cost 1,500.50 dollars.", "2 Hunde kosten 1.500,50 Dollar."),
        ("OK.", "Gut."),
    ]
    write_pairs(Path("train"), [*clean, *NOISE.values()])
    manyheads("prepare", project, *FILTERS)
    assert sorted(stored_pairs()) == sorted(clean)
    sections = Path("data/report.txt").read_text().split("\n\n")
    for reason, (_, target) in NOISE.items():
        assert any(section.startswith(f"{reason}: 1 ") and target in section for section in sections)


def test_swapped_sides_are_named(project):
    write_pairs(Path("train"), [pair[::-1] for pair in pairs_in("train")])
    outcome = manyheads(
        "prepare", project, FILTERS[0], "data.max_lost=1", "data.train.1={source: train.de, target: train.en}"
    )
    assert "data.train.0: " in outcome.err and "pairs run from de to en" in outcome.err


@pytest.mark.parametrize(
    ("source", "target", "differ"),
    [("at 3 pm", "um drei", False), ("10,000", "10 000", False), ("in ٢٠٢٤", "im Jahr 2024", False), ("5", "6", True)],
)
def test_numbers_may_be_written_in_other_ways(source, target, differ):
    assert numbers_differ(source, target) == differ


def test_augmentation_adds_copies_and_keeps_the_originals(project):
    pairs = pairs_in("train")
    targets = dict(pairs)
    for kind in ("case", "typos", "copies"):
        manyheads("prepare", project, f"data.augment.{kind}=0.25", f"data.dir={kind}", "data.clean.max_ratio=null")
        added = [pair for pair in stored_pairs(Path(kind)) if pair not in pairs]
        assert len(stored_pairs(Path(kind))) - len(added) >= len(pairs) and 30 < len(added) < 70
        for source, target in added:
            if kind == "case":
                assert targets[source.capitalize()] == target or targets[source.capitalize()].upper() == target
            elif kind == "typos":
                assert any(abs(len(source) - len(own)) <= 1 and targets[own] == target for own in targets)
            else:
                assert {*source.split()} & {*target.split()} - {"in"}
