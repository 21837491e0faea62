"""Scores of translations, against sacreBLEU's command and the published figures."""

import csv
import gzip
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from sacrebleu.metrics import BLEU
from support.harness import manyheads, refused

from manyheads.config.score import ScoreConfig
from manyheads.data.corpora.text import read_lines
from manyheads.metrics.base import measure
from manyheads.metrics.bleu import Bleu
from manyheads.metrics.tokenised import tokenise


def scored(*arguments, command="score", lang="de"):
    return json.loads(manyheads(command, *arguments, "--lang", lang, "--json").out)


@pytest.mark.parametrize("system", ["OpenNMT", "PROMT", "Online-W"])
def test_score_reproduces_every_published_wmt22_figure(public_data, system):
    folder = public_data / "wmt22-systems"
    with (folder / "published-scores.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["system"] == system]
    found = {}
    for label, names in {"A": "A", "B": "B", "all": "AB"}.items():
        references = [f"--ref={folder}/ref.{name}.de.gz" for name in names]
        scores = scored("--hyp", folder / f"hyp.{system}.de.gz", *references)
        assert scores["signature"].startswith(f"nrefs:{len(names)}|")
        found |= {f"{metric}-{label}": scores[metric] for metric in ("bleu", "chrf")}
    assert found == pytest.approx({row["metric"]: float(row["score"]) for row in rows}, abs=1e-9)


@pytest.fixture
def systems(public_data):
    for name in ("hyp.OpenNMT", "hyp.PROMT", "ref.A"):
        lines = gzip.decompress((public_data / f"wmt22-systems/{name}.de.gz").read_bytes()).splitlines(True)
        Path(name).write_bytes(b"".join(lines[:60]))


def sacrebleu_says(*arguments):
    command = [sys.executable, "-m", "sacrebleu", "ref.A", "-m", "bleu", "chrf", "ter", "-w", "6", *arguments]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def test_ter_and_intervals_are_those_of_sacrebleus_command(systems):
    found = scored("--hyp", "hyp.PROMT", "--ref", "ref.A", "--ter", "--confidence")
    expected = json.loads(sacrebleu_says("-i", "hyp.PROMT", "--confidence"))
    for name, entry in zip(("bleu", "chrf", "ter"), expected, strict=True):
        assert (found[name], found[f"{name}_confidence"]) == pytest.approx((entry["score"], entry["confidence_var"]))
    assert "bs:1000" in found["signature"]


def test_compare_is_sacrebleus_paired_bootstrap_and_equal_outputs_do_not_differ(systems):
    files = ["--hyp=hyp.OpenNMT", "--hyp=hyp.PROMT", "--hyp=hyp.OpenNMT", "--ref=ref.A"]
    baseline, other, same = scored(*files, "--ter", command="compare")["systems"]
    table = sacrebleu_says("-i", "hyp.OpenNMT", "hyp.PROMT", "--paired-bs", "-f", "text")
    assert re.findall(r"\(p = ([\d.]+)\)", table) == [
        f"{other[f'{name}_p_value']:.4f}" for name in ("bleu", "chrf", "ter")
    ]
    assert f"{other['bleu']:.6f}" in table
    assert (baseline["bleu_p_value"], same["bleu_p_value"]) == (None, 1)
    assert "baseline" in manyheads("compare", *files, "--lang=de").out
    assert "at least twice" in refused("compare", *files[2:], "--lang=de")


@pytest.mark.parametrize(
    ("name", "style", "published_length"),
    [
        ("newstest/newstest2014.en-de.de.gz", "compound-split", 64496),
        ("multi30k/test_2016_flickr.de.gz", "lower-cased", 12103),
    ],
)
def test_tokenised_references_are_as_long_as_the_published_ones(public_data, name, style, published_length):
    lines = tokenise(list(read_lines(public_data / name)), "de", style)
    assert sum(len(line.split()) for line in lines) == published_length


def test_tokenised_bleu_is_labelled_apart():
    Path("ref").write_text("Das Baden-Baden-Spiel ist jetzt aus.\n")
    Path("hyp").write_text("das Baden-Baden-Spiel ist jetzt aus.\n")
    found = scored("--hyp=hyp", "--ref=ref", "--tokenised=compound-split")
    assert found["tokenised_bleu"] == pytest.approx(100 * (9 / 10 * 8 / 9 * 7 / 8 * 6 / 7) ** 0.25)
    assert found["bleu"] == pytest.approx(100 * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25)
    out = manyheads("score", "--hyp=hyp", "--ref=ref", "--lang=de", "--tokenised=lower-cased").out
    assert "Tokenised BLEU (not sacreBLEU's) 100.00" in out


def test_score_steps_around_sacrebleus_traps():
    Path("ref").write_text("a b c d e\nf g h i j\n")
    Path("bom").write_text("\ufeffa b c d e\r\nf g h i j")
    Path("short").write_text("a b c d e\n")
    Path("longer").write_text("a b c d e\nf g h i j\n\n")
    Path("empty").touch()
    assert "BLEU 100.00" in manyheads("score", "--hyp", "bom", "--ref", "ref", "--lang", "de").out
    assert "short has 1 lines but ref has 2" in refused("score", "--hyp", "short", "--ref", "ref", "--lang", "de")
    assert "longer has 3 lines" in refused("score", "--hyp", "longer", "--ref", "ref", "--lang", "de")
    for name, order in {"ab.sgm": "ab", "ba.sgm": "ba"}.items():
        Path(name).write_text("".join(f'<doc docid="{doc}"><seg id="1">{doc}</seg></doc>\n' for doc in order))
    assert "the same order" in refused("score", "--hyp", "ab.sgm", "--ref", "ba.sgm", "--lang", "de")
    assert "no sentences" in refused("score", "--hyp", "empty", "--ref", "empty", "--lang", "de")


@pytest.mark.parametrize(
    "lang", ["zh", "zh-CN", "ZH_tw", "zho_Hans", "cmn", "chi", "Chinese", "yue", "en-zh", "zh_CN.UTF-8"]
)
def test_chinese_gets_its_tokeniser_however_it_is_spelt(lang):
    assert "tok:zh" in measure(["bleu"], ["你好世界"], [["你好世界"]], lang, ScoreConfig())["signature"]


@pytest.mark.parametrize("lang", ["de", "deu_Latn", "German", "no", "src", "made up", "zh-en"])
def test_other_languages_get_the_usual_tokeniser(lang):
    assert Bleu(lang, ScoreConfig()).metric.tokenizer_signature == "13a"


def test_score_reads_tables_and_the_sgml_and_xml_of_wmt(public_data):
    Path("t.csv").write_text("id;source;system;German;second\n1;x;a b c d e;a b c d f;a b c d e\n")
    assert scored("--hyp=t.csv", "--hyp-column=system", "--ref=t.csv")["bleu"] < 70
    both = scored("--hyp=t.csv", "--hyp-column=3", "--ref=t.csv", "--ref-column=4", "--ref-column=second")
    assert (round(both["bleu"]), both["signature"][:7]) == (100, "nrefs:2")
    xml = public_data / "real-files/wmt-format.sample-src-ref.xml.gz"
    assert scored("--hyp", xml, "--hyp-column=ref.A", "--ref", xml, lang="ha")["chrf"] == 100


def write_lines(**files):
    for name, lines in files.items():
        Path(name).write_text("".join(f"{line}\n" for line in lines))


def test_a_script_without_spaces_is_scored_by_characters_and_any_tokeniser_can_be_chosen():
    hyp = ["แมวของผมชอบนอนอยู่บนเก้าอี้"]
    ref = ["แมวของฉันชอบนอนอยู่บนเก้าอี้"]
    write_lines(hyp=hyp, ref=ref)
    expected = BLEU(tokenize="char").corpus_score(hyp, [ref]).score
    assert scored("--hyp=hyp", "--ref=ref", lang="tha_Thai")["bleu"] == expected > 50
    assert scored("--hyp=hyp", "--ref=ref", "--tokenize=char", lang="xx")["bleu"] == expected
    compared = scored("--hyp=hyp", "--hyp=ref", "--ref=ref", "--tokenize=char", command="compare")
    assert compared["systems"][0]["bleu"] == expected
    assert scored("--hyp=hyp", "--ref=ref", lang="en")["bleu"] == expected
    assert "TER would take whole phrases" in refused("score", "--hyp=hyp", "--ref=ref", "--lang=en", "--ter")


@pytest.mark.parametrize("lang", [["--lang=zh"], []])
def test_answers_in_chinese_are_scored_by_characters(lang):
    write_lines(hyp=["北京大学图书馆", "长江。"], ref=["北京大学", "长江"])
    found = json.loads(manyheads("score", "--task=question_answering", "--hyp=hyp", "--ref=ref", "--json", *lang).out)
    assert (found["f1"], found["exact_match"]) == pytest.approx((100 * (8 / 11 + 1) / 2, 50))


def test_a_gap_in_a_second_reference_is_no_reference():
    hyp = ["a b c d e", "f g h i"]
    first = ["a b c d e v w x y z", "f g h i j k l m n o"]
    second = ["z y x w v", " "]
    write_lines(hyp=hyp, first=first, second=second)
    files = ("--hyp=hyp", "--ref=first", "--ref=second")
    expected = BLEU().corpus_score(hyp, [first, [second[0], None]]).score
    found = scored(*files, "--tokenised=lower-cased")
    assert found["bleu"] == found["tokenised_bleu"] == expected < 60
    assert scored(*files, "--hyp=first", command="compare")["systems"][0]["bleu"] == expected
    assert "second is blank in 1 of its 2 lines, such as line 2" in manyheads("score", *files, "--lang=en").err


@pytest.mark.parametrize(
    ("line", "kind"), [("Le bou@@ lan@@ ger voit", "cut into subwords"), ("Il voit la mer .", "tokenised")]
)
def test_scoring_tokenised_text_is_warned_of(line, kind):
    write_lines(hyp=[line], ref=["Voit-il la mer ?"])
    said = manyheads("score", "--hyp=hyp", "--ref=ref", "--lang=fr").err
    assert f"hyp looks {kind}: 1 of its first 1 lines" in said and "ref looks" not in said
    assert f"hyp looks {kind}" in manyheads("score", "--hyp=ref", "--ref=hyp", "--lang=fr").err


def test_saved_scores_serve_only_for_the_precision_that_made_them(trained):
    run = shutil.copytree(trained, "run")
    again = ("run", "run/config.yaml", "run_dir=run")
    assert "Scoring" not in manyheads(*again).err
    manyheads("evaluate", run, "--precision=bf16")
    assert "Scoring" in manyheads(*again).err
