"""`compare` on run folders and with any metric, and its page in a real browser."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import sacrebleu
from playwright.sync_api import sync_playwright
from support.harness import manyheads, pairs_in, refused

from manyheads import Metric

MARKUP = [
    '<script>document.title = "ran"</script> ein Hund',
    "<img src=x onerror=\"document.title = 'ran'\"> eine Katze",
    "</td></table><h1>{{ 7 * 7 }} &amp; mehr</h1>",
]


class Exact(Metric):
    scores = ("exact",)

    def __call__(self, answers, references):
        return {"exact": 100 * sum(map(str.__eq__, answers, references[0])) / len(answers)}


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))


def compared(*arguments):
    return json.loads(manyheads("compare", *arguments, "--json").out)


def test_any_metric_gets_an_interval_and_a_p_value():
    rng = random.Random(0)
    references = [f"Satz {number}" for number in range(2000)]
    write("ref", references)
    for name, share in (("base", 0.5), ("alike", 0.5), ("better", 0.6)):
        write(name, [line if rng.random() < share else "falsch" for line in references])
    files = ["--hyp=base", "--hyp=alike", "--hyp=better", "--hyp=base", "--ref=ref", "--lang=de"]
    base, alike, better, same = compared(*files, f"--metric={__name__}:Exact")["systems"]
    assert base["exact"] == 100 - Path("base").read_text().count("falsch") / 20
    assert base["exact_confidence"] == pytest.approx(196 * (0.25 / 2000) ** 0.5, rel=0.2)  # of a binomial
    assert better["exact_p_value"] < 0.01 < 0.05 < alike["exact_p_value"] < same["exact_p_value"] == 1


@pytest.fixture
def runs(trained):
    """Two runs whose translations differ, and whose data is elsewhere."""
    for name in ("one", "other"):
        shutil.copytree(trained, name)
    manyheads("evaluate", "other", "decode.max_tokens=3")
    return "one", "other"


def test_run_folders_are_compared_on_their_test_sets_and_with_files(runs, small):
    write("right", [target for _, target in pairs_in(small.parent / "test")])
    *of_runs, right = compared(*runs, "--hyp=right", "--output=page.html")["held-out"]["systems"]
    recorded = [json.loads(Path(run, "scores.json").read_text())["held-out"]["bleu"] for run in runs]
    assert [row["bleu"] for row in of_runs] == pytest.approx(recorded)
    assert right["bleu"] == pytest.approx(100) and recorded[0] > recorded[1]
    assert pairs_in(small.parent / "test")[0][0] in Path("page.html").read_text()

    assert "share no test set named x" in refused("compare", *runs, "--test-set=x")
    assert "--ref is not for run folders" in refused("compare", *runs, "--ref=right")
    assert "give it as --hyp" in refused("compare", "one", "right")
    shutil.copy("one/translations/held-out.txt", "other/translations")
    assert "has changed since: run manyheads evaluate other" in refused("compare", *runs)


def test_the_page_replaces_only_an_earlier_page():
    write("text", ["Ein Hund."])
    command = ["compare", "--hyp=text", "--hyp=text", "--ref=text", "--lang=de"]
    manyheads(*command, "--output=page.html")
    manyheads(*command, "--output=page.html")
    Path("mine.html").write_text("<p>Mine")
    assert "is not from manyheads" in refused(*command, "--output=mine.html")
    assert "suffix" in refused(*command, "--output=text")


@pytest.mark.e2e
def test_a_browser_shows_the_scores_and_shows_markup_as_text():
    browser = shutil.which("chromium")
    if not (browser or os.environ.get("MANYHEADS_REQUIRE_SLURM")):
        pytest.skip("chromium is not installed")
    long = " ".join(["der rote Hund rennt"] * 3)
    references = [*MARKUP, long]
    old = ["nichts", MARKUP[1], MARKUP[2], long.replace("rote", "blaue", 1)]
    new = [MARKUP[0], "eine Katze", MARKUP[2], long]
    for name, lines in (("ref", references), ("source", references[::-1]), ("old", old), ("<b>new", new)):
        write(name, lines)
    files = ["--hyp=old", "--hyp=<b>new", "--ref=ref", "--source=source"]
    manyheads("compare", *files, "--lang=de", "--output=page.html")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(Path("page.html").absolute().as_uri())

        def texts(selector):
            return page.locator(selector).all_inner_texts()

        assert (page.title(), len(requested)) == ("old and <b>new", 1)
        assert (page.locator("script, img, b").count(), texts("h1")) == (0, ["Comparison of systems"])
        assert texts(".scores .score")[::2] == [
            f"{sacrebleu.corpus_bleu(x, [references]).score:.2f}" for x in (old, new)
        ]
        assert texts(".better .after") == [MARKUP[0], long]
        assert texts(".better tr:last-child mark") == ["blaue", "rote"]
        assert (texts(".worse .before"), texts(".worse .source")) == ([MARKUP[1]], [MARKUP[2]])
        by_length, _, by_frequency = page.locator(".buckets").all()
        of_long = by_length.locator("tr", has_text="10 to 19").locator(".score").all_inner_texts()
        assert of_long == [f"{sacrebleu.corpus_bleu(x[3:], [[long]]).score:.1f}" for x in (old, new)]
        assert by_frequency.locator("tbody th").all_inner_texts() == ["1", "2 to 4"]
        assert by_length.locator(".bar").last.bounding_box()["width"] > 50
