"""Filters for crawled pairs, and augmentation."""

import re
from pathlib import Path

import pytest
from support.harness import manyheads, pairs_in, refused, stored_pairs, write_pairs

from manyheads.data.prepare import filters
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


@pytest.mark.parametrize(
    ("source", "target", "differ"),
    [
        ("at 3 pm", "um drei", False),
        ("10,000", "10 000", False),
        ("in ٢٠٢٤", "im Jahr 2024", False),
        ("5", "6", True),
        ("at 6 pm", "um 18 Uhr", False),
        ("at 8:00 p.m.", "um 20 Uhr", False),
        ("at 6 pm", "um 19 Uhr", True),
    ],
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


SERBIAN = [
    (
        "The minister said that the government would adopt a new law.",
        "Ministar je izjavio da će vlada usvojiti novi zakon.",
    ),
    (
        "The coach said that his players had shown great character.",
        "Trener je izjavio da su njegovi igrači pokazali veliki karakter.",
    ),
]


@pytest.mark.parametrize("lang", ["sr", "sr-Latn"])
def test_serbian_in_latin_letters_is_serbian(lang):
    checks = [filters.language_check(lang), filters._script_check(lang)]
    assert not any(is_wrong(target) for is_wrong in checks for _, target in SERBIAN)
    assert checks[0](SERBIAN[1][0])
    assert checks[1]("Министар изјавио.") == (lang == "sr-Latn")


def test_simplified_chinese_is_not_taken_for_traditional(project):
    texts = {"zh-TW": ["請開門。", "書在這裡。"], "zh-CN": ["我喜欢学习。", "这辆车是红色的。"]}
    units = "".join(
        f'<tu><tuv xml:lang="en"><seg>Line {len(text)}.</seg></tuv><tuv xml:lang="{lang}"><seg>{text}</seg></tuv></tu>'
        for lang, some in texts.items()
        for text in some
    )
    Path("memory.tmx").write_text(f"<tmx><body>{units}</body></tmx>")
    settings = ("data.train={path: memory.tmx}", "data.target_lang=zh-TW", "data.valid=null", "data.test=null")
    assert "2 of its 4 segments" in manyheads("prepare", project, *settings, "data.vocab_size=285").err
    assert sorted(target for _, target in stored_pairs()) == sorted(texts["zh-TW"])
    assert list(map(filters._script_check("zh-TW"), [*texts["zh-TW"], *texts["zh-CN"]])) == [False, False, True, True]


def test_keys_are_not_taken_for_the_source_text(project):
    units = "".join(
        f'<trans-unit id="{key}"><source>{key}</source><target>{text}</target></trans-unit>'
        for key, text in {"menu.file.open": "Datei öffnen", "button_save": "Speichern", "Close": "Schließen"}.items()
    )
    Path("keys.xlf").write_text(f'<xliff><file source-language="en" target-language="de">{units}</file></xliff>')
    corpus = "data.train.1={path: keys.xlf}"
    assert "own keys, such as 'menu.file.open'" in refused("prepare", project, corpus)
    manyheads("prepare", project, corpus, "data.train.1.columns=[source, target]")


def test_the_report_names_each_corpus_shows_examples_of_each_and_counts_copies_apart(project):
    write_pairs(Path("train"), [*pairs_in("train"), *((f"Same {n}.", f"Same {n}.") for n in range(9))])
    write_pairs(Path("more"), [("A fish.", "Ein Fisch."), ("Alike.", "Alike.")])
    more = "data.train.1={source: more.en, target: more.de}"
    manyheads("prepare", project, more, "data.augment.case=0.5")
    report = Path("data/report.txt").read_text()
    assert re.search(r"data.train.0 \(train.en, train.de\) +209 +\d\d+ ", report)
    assert "data.train.1 (more.en, more.de)\n    Alike." in report
    write_pairs(Path("more"), [("Alike.", "Alike.")])
    assert "nothing would be left of data.train.1" in refused("prepare", project, more, "data.dir=other")
