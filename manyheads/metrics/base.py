"""The metric's interface, and scores as they are shown."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from manyheads.config.choice import Configurable
from manyheads.config.score import ScoreConfig
from manyheads.errors import UserError

Lines = Sequence[str]
_TITLES = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "ter": "TER",
    "comet": "COMET",
    **{f"rouge{kind}": f"ROUGE-{kind}" for kind in "12L"},
    "tokenised_bleu": "Tokenised BLEU (not sacreBLEU's)",
}


class Metric(Configurable):
    scores: ClassVar[tuple[str, ...]]  # their names, the chief one first
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    sources: Lines | None = None  # of the answers that it is about to score, where they are known

    def __init__(self, lang: str, config: ScoreConfig, settings: Any = None) -> None:
        """It is made once before training too, so this is the place to refuse a language."""
        self.lang, self.config, self.settings = lang, config, settings

    def fetch(self) -> None:
        """Download what it needs, and raise if it does not work. `submit` calls this, and so does a new run."""

    def check_references(self, references: Sequence[Lines]) -> None:
        """Raise a `UserError` if it cannot score against these. It is asked before training too."""

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        """Each of `scores`, and a `signature` that says how. `references` has a list for each right answer."""
        raise NotImplementedError


def measure(
    own: Sequence[str],
    answers: Lines,
    references: Sequence[Lines],
    lang: str,
    wanted: ScoreConfig,
    sources: Lines | None = None,
) -> dict:
    """By a task's own metrics and those that `wanted` adds. `signature` is the first one's."""
    check_lengths(answers, references)
    if sources is not None and len(sources) != len(answers):
        raise UserError(f"{len(answers)} translations, but {len(sources)} sources")
    scores: dict[str, Any] = {}
    for choice in wanted.metrics_beside(own):
        metric = choice.build(lang, wanted)
        metric.sources = sources
        found = {"signature": choice.name} | metric(answers, references)
        signature = f"{choice.cls.scores[0]}_signature" if scores else "signature"
        scores[signature] = found.pop("signature")
        scores |= found | {name: float(found[name]) for name in choice.cls.scores if name in found}
    return scores | {"sentences": scores.get("sentences", len(answers))}


def check_lengths(answers: Lines, references: Sequence[Lines]) -> None:
    if not answers:
        raise UserError("there are no sentences to score")
    if any(len(reference) != len(answers) for reference in references):  # sacreBLEU would score the shortest
        raise UserError(f"{len(answers)} translations, but {[len(lines) for lines in references]} reference lines")


def by_row(answers: Lines, references: Sequence[Lines]) -> list[tuple[str, list[str]]]:
    """Each answer with its right ones, unless it has none."""
    rows = ((answer, [*filter(None, right)]) for answer, *right in zip(answers, *references, strict=True))
    return [row for row in rows if row[1]]


def title_of(score: str) -> str:
    return _TITLES.get(score) or score.replace("_", " ").replace("f1", "F1")


def describe_scores(scores: dict[str, Any], names: Iterable[str]) -> str:
    """A line for each signature, with the scores that it covers."""
    lines: list[tuple[list[str], str]] = []
    for name in (name for name in names if name in scores):
        if not lines or f"{name}_signature" in scores:
            lines.append(([], scores.get(f"{name}_signature", scores["signature"])))
        interval = f" ± {scores[f'{name}_confidence']:.2f}" if f"{name}_confidence" in scores else ""
        lines[-1][0].append(f"{title_of(name)} {scores[name]:.{3 if 'bits' in name else 2}f}{interval}")
    return "\n".join(f"{', '.join(shown)}  {signature}" for shown, signature in lines)
