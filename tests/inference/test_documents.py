"""`translate` on documents and with `--json`, and `align`, with a real model."""

import json
from pathlib import Path

import pytest
from support.harness import manyheads, pairs_in, refused
from support.structures import structure_of

from manyheads import Translator, UserError, load
from manyheads.data.links import links_in

MARKDOWN = "# {0}\n\n- **{1}**\n\n```\n{0}\n```\n"
PO = 'msgid ""\nmsgstr "Content-Type: text/plain; charset=UTF-8\\nLanguage: de\\n"\n\n'
PO += 'msgid "{0}"\nmsgstr "{2}"\n\nmsgid "{1}"\nmsgstr "{3}"\n'
SRT = "1\n00:00:01,000 --> 00:00:02,000\n{0}\n\n2\n00:00:03,000 --> 00:00:04,000\n{1}\n"


@pytest.fixture(scope="module")
def pairs(small):
    return pairs_in(small.parent / "test")


@pytest.fixture(scope="module")
def both(trained, pairs):
    """Two sentences, and then their translations."""
    sources = [source for source, _ in pairs[:2]]
    return *sources, *Translator(trained).translate(sources)


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("a.md", MARKDOWN, "# {2}\n\n- **{3}**\n\n```\n{0}\n```\n"),
        ("a.HTML", "<p>{0}</p><pre>{0}</pre><p>{1}", "<p>{2}</p><pre>{0}</pre><p>{3}"),
        ("a.po", PO.replace("{2}", "").replace("{3}", ""), PO),
        ("a.srt", SRT, SRT.replace("{0}", "{2}").replace("{1}", "{3}")),
        ("a.csv", "id;en\n1;{0}\n2;{1}\n", "id;en;de\n1;{0};{2}\n2;{1};{3}\n"),
        ("a.json", '{{"{0}": "{1}"}}', '{{"{0}": "{3}"}}'),
    ],
)
def test_a_document_comes_back_as_one_of_its_kind(trained, both, name, source, expected):
    Path(name).write_text(source.format(*both))
    manyheads("translate", trained, "--input", name, "--output", f"de.{name}")
    assert Path(f"de.{name}").read_text() == expected.format(*both)


def test_a_document_may_come_from_a_pipe_or_from_python_and_be_shared_by_ranks(trained, both):
    text = MARKDOWN.format(*both)
    (expected,) = load(trained).translate([text], format="markdown")
    assert expected != text and structure_of(expected, "markdown") == structure_of(text, "markdown")
    assert manyheads("translate", trained, "--format=markdown", stdin=text).out == expected
    Path("a.md").write_text(text)
    assert manyheads("translate", trained, "--input=a.md", "--data=2").out == expected
    with pytest.raises(UserError, match="must be one of markdown"):
        load(trained).translate([text], format="docx")


def test_a_table_is_answered_as_lines_unless_the_output_is_a_table(trained, both):
    Path("a.tsv").write_text(f"en\tde\n{both[0]}\tx\n{both[1]}\ty\n")
    assert manyheads("translate", trained, "--input=a.tsv").out.splitlines() == list(both[2:])


@pytest.mark.parametrize(
    ("input", "output", "options"),
    [
        ("a.md", "b.html", []),
        ("a.txt", "b.xlf", []),
        ("a.txt", "b.docx", []),
        ("a.mdx", "b.mdx", []),
        ("a.md", "b.md", ["--as-is"]),
        ("a.md", "b.md", ["--json"]),
    ],
)
def test_an_output_whose_suffix_would_be_untrue_is_refused(trained, input, output, options):
    Path(input).write_text("The dog.\n")
    assert "its suffix belies" in refused("translate", trained, "--input", input, "--output", output, *options)
    assert not Path(output).exists()


def test_json_has_each_lines_scores_alignment_and_faults(trained, pairs):
    lines = [pairs[0][0], "", f"{pairs[1][0]} 987654"]
    outcome = manyheads("translate", trained, "--json", stdin="\n".join(lines))
    first, blank, third = map(json.loads, outcome.out.splitlines())
    translator = load(trained)
    assert [row["translation"] for row in (first, blank, third)] == translator.translate(lines)
    assert (blank["line"], blank["words"], blank["faults"]) == (2, [], [])
    assert third["faults"] == ["numbers"]
    assert "1 line with other numbers than their source (the first is line 3)" in outcome.err

    (scored,) = translator.score([(lines[0], first["translation"])])
    assert first["score"] == pytest.approx(scored.score, abs=0.05)
    assert len(first["word_scores"]) == len(first["words"])
    assert scored.log_probability - 0.05 < sum(first["word_scores"]) < 0  # the end token's is the rest
    assert first["alignment"] == [list(link) for link in translator.details(lines[:1])[0].alignment] != []


@pytest.mark.parametrize("layout", [["--tensor=2"], ["--pipeline=2"], ["--data=2"]], ids=str)
def test_given_pairs_are_aligned_alike_on_any_layout(trained, pairs, layout):
    rows = [*pairs[:6], ("", ""), ("dog", "")]
    Path("pairs.en").write_text("".join(f"{source}\n" for source, _ in rows))
    Path("pairs.de").write_text("".join(f"{target}\n" for _, target in rows))
    out = manyheads("align", trained, "--source=pairs.en", "--target=pairs.de", "--precision=fp32", *layout).out
    expected = load(trained, precision="fp32").align(rows)
    assert [links_in(line) for line in out.splitlines()] == expected
    assert all(expected[:6]) and expected[6:] == [[], []]


def test_an_export_to_ctranslate2_handles_text_as_its_model_does(trained, pairs):
    manyheads("export", trained, "--format=ctranslate2", "--output=out")
    texts = [f"<p>{one} <b>{other}</b></p> " for (one, _), (other, _) in zip(pairs[:5], pairs[5:], strict=False)]
    ours, exported = (load(path, precision="fp32", beam=1) for path in (trained, "out"))
    assert exported.translate(texts) == ours.translate(texts)
    assert exported.score(pairs[:3]) == [pytest.approx(score, abs=1e-3) for score in ours.score(pairs[:3])]
    (details,) = exported.details([pairs[0][0]])
    assert details.word_scores == pytest.approx(ours.details([pairs[0][0]])[0].word_scores, abs=1e-3)
    assert details.alignment
    assert exported.translate(["The <b>dog</b> sees"])[0].count("b>") == 2


def test_a_column_that_cannot_be_found_is_asked_for_by_its_option(trained):
    Path("a.jsonl").write_text('{"id": 1, "body": "The dog"}\n')
    for output in ("b.jsonl", "b.txt"):
        assert "Give --column" in refused("translate", trained, "--input=a.jsonl", "--output", output)
