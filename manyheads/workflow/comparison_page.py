"""A comparison as one HTML page that needs no other file and runs no script. `comparison.html` has its layout."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from manyheads.data.corpora.stems import word_spans
from manyheads.documents.details import faults_as_is
from manyheads.errors import UserError
from manyheads.files import write_text
from manyheads.metrics import analysis, significance
from manyheads.metrics.base import title_of
from manyheads.metrics.contest import Contest, System

_GENERATOR = '<meta name="generator" content="manyheads compare">'
_SHOWN_CHANGES = 20  # of each system, in each direction
_MOST_MARKED_WORDS = 1000  # since finding the differences takes time by the square of the length

Corpus = Callable[[str], Iterable[str]]  # from a language, to the texts in which its words are counted


def check_page_path(path: Path) -> None:
    """Refuse a path that does not end as a page's does, or that holds anything but an earlier page."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{path} would hold a web page, which its suffix belies. End it in .html")
    if not path.parent.is_dir():
        raise UserError(f"there is no folder {path.parent}")
    if path.exists() and not (path.is_file() and _GENERATOR.encode() in path.read_bytes()):
        raise UserError(f"{path} is not from manyheads compare, and would be replaced. Write to another place")


def write_page(path: Path, contests: dict[str, Contest], comparisons: dict[str, dict], corpus: Corpus | None) -> None:
    """Write a section for each contest. Words are counted in the `corpus`, or else in the references."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.globals |= {"title_of": title_of, "marked": _marked, "signature_key": significance.signature_key}
    template = environment.from_string(files(__package__).joinpath("comparison.html").read_text("utf-8"))
    sections = [_section(name, contest, comparisons[name], corpus) for name, contest in contests.items()]
    page = template.render(sections=sections, has_corpus=bool(corpus), significance=significance.SIGNIFICANCE)
    write_text(path, page)


def _section(name: str, contest: Contest, comparison: dict[str, Any], corpus: Corpus | None) -> dict[str, Any]:
    """Return all that the page shows of one test set."""
    references = analysis.first_references(contest)
    frequencies = analysis.word_frequencies(contest, corpus(contest.lang) if corpus else references)
    ranking = analysis.ranking_metric(contest)
    reference_words = sum(len(analysis.words_of(text)) for text in references)
    return {
        "name": name,
        "contest": contest,
        "references": references,
        "comparison": comparison,
        "length_ratios": [
            sum(len(analysis.words_of(line)) for line in system.lines) / max(reference_words, 1)
            for system in contest.systems
        ],
        "faults": [_faults(contest, system) for system in contest.systems],
        "by_length": {metric.scores[0]: analysis.by_length(contest, metric) for metric in contest.metrics},
        "by_frequency": analysis.by_frequency(contest, frequencies),
        "ranked_by": ranking.scores[0],
        "changes": [(system, *analysis.changes(contest, ranking, system)) for system in contest.systems[1:]],
        "shown": _SHOWN_CHANGES,
    }


def _faults(contest: Contest, system: System) -> Counter[str] | None:
    """Count a system's lines by their faults, if it translates and the sources are known."""
    if contest.sources is None or "bleu" not in contest.own_metrics:
        return None
    pairs = zip(contest.sources, system.lines, strict=True)
    return Counter(fault for source, line in pairs for fault in faults_as_is(source, line))


def _marked(text: str, other: str) -> Iterator[tuple[str, bool]]:
    """Yield a text in stretches, each with whether its words are missing from their place in the other text."""
    spans = word_spans(text)
    words = [text[start:stop] for start, stop in spans]
    other_words = [other[start:stop] for start, stop in word_spans(other)]
    done = 0
    if max(len(words), len(other_words)) <= _MOST_MARKED_WORDS:
        for action, first, end, _, _ in SequenceMatcher(None, words, other_words, autojunk=False).get_opcodes():
            if action in ("replace", "delete"):
                start = spans[first][0]
                yield text[done:start], False
                done = spans[end - 1][1]
                yield text[start:done], True
    yield text[done:], False
