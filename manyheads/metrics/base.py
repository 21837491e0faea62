"""The metric's interface, and scores as they are shown."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from manyheads.config.choice import Configurable
from manyheads.config.score import ScoreConfig
from manyheads.errors import UserError

Lines = Sequence[str]
_TITLES = {
    "bleu": "BLEU",
    "document_bleu": "Document BLEU",
    "chrf": "chrF",
    "ter": "TER",
    "comet": "COMET",
    **{f"rouge{kind}": f"ROUGE-{kind}" for kind in "12L"},
    "tokenised_bleu": "Tokenised BLEU (not sacreBLEU's)",
}


class Metric(Configurable):
    """The base class of a way to score answers against references."""

    scores: ClassVar[tuple[str, ...]]  # their names, the chief one first
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    sources: Lines | None = None  # of the answers that it is about to score, where they are known

    def __init__(self, lang: str, config: ScoreConfig, settings: Any = None) -> None:
        """Set the metric up for answers in the language `lang`.

        It is made once before training too, so this is the place to refuse a language.
        """
        self.lang = lang
        self.config = config
        self.settings = settings

    def fetch(self) -> None:
        """Download what it needs, and raise if it does not work. `submit` calls this, and so does a new run."""

    def check_references(self, references: Sequence[Lines]) -> None:
        """Raise a `UserError` if it cannot score against these. It is asked before training too."""

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        """Return each of `scores` by name, and a `signature` that says how they were computed.

        `references` has a list of lines for each right answer.
        """
        raise NotImplementedError

    def by_sentence(self, answers: Lines, references: Lines) -> Sequence[float]:
        """Return the chief score of each answer by itself, as a reward needs it. By default each is scored as a set."""
        sources = self.sources
        scores = []
        for place, (answer, reference) in enumerate(zip(answers, references, strict=True)):
            self.sources = sources and sources[place : place + 1]
            scores.append(self([answer], [[reference]])[self.scores[0]])
        self.sources = sources
        return scores


def measure(
    own: Sequence[str],
    answers: Lines,
    references: Sequence[Lines],
    lang: str,
    wanted: ScoreConfig,
    sources: Lines | None = None,
) -> dict:
    """Return the answers' scores by a task's `own` metrics and those that `wanted` adds, with a count of `sentences`.

    `signature` is the first metric's. Each other metric's is under its chief score's name, as in `chrf_signature`.
    """
    check_lengths(answers, references)
    if sources is not None and len(sources) != len(answers):
        raise UserError(f"{len(answers)} translations, but {len(sources)} sources")
    scores: dict[str, Any] = {}
    for choice in wanted.metrics_beside(own):
        metric = choice.build(lang, wanted)
        metric.sources = sources
        result = {"signature": choice.name} | metric(answers, references)
        signature_key = f"{choice.cls.scores[0]}_signature" if scores else "signature"
        scores[signature_key] = result.pop("signature")
        scores |= result | {name: float(result[name]) for name in choice.cls.scores if name in result}
    return scores | {"sentences": scores.get("sentences", len(answers))}


def check_lengths(answers: Lines, references: Sequence[Lines]) -> None:
    """Refuse an empty list of answers, and any list of references of another length."""
    if not answers:
        raise UserError("there are no sentences to score")
    if any(len(reference) != len(answers) for reference in references):  # sacreBLEU would score the shortest
        raise UserError(f"{len(answers)} translations, but {[len(lines) for lines in references]} reference lines")


def by_row(answers: Lines, references: Sequence[Lines]) -> list[tuple[str, list[str]]]:
    """Return each answer with its references that are not empty. An answer that has none is left out."""
    rows = []
    for answer, *row in zip(answers, *references, strict=True):
        right = [reference for reference in row if reference]
        if right:
            rows.append((answer, right))
    return rows


def title_of(score: str) -> str:
    """Return a score's name as it is shown to the user, such as `BLEU` for `bleu`."""
    return _TITLES.get(score) or score.replace("_", " ").replace("f1", "F1")


def describe_scores(scores: dict[str, Any], names: Iterable[str]) -> str:
    """Return the named scores as text: a line for each signature, with the scores that it covers."""
    lines: list[tuple[list[str], str]] = []
    for name in names:
        if name not in scores:
            continue
        if not lines or f"{name}_signature" in scores:
            lines.append(([], scores.get(f"{name}_signature", scores["signature"])))
        interval = f" ± {scores[f'{name}_confidence']:.2f}" if f"{name}_confidence" in scores else ""
        decimals = 3 if "bits" in name else 2
        shown, _ = lines[-1]
        shown.append(f"{title_of(name)} {scores[name]:.{decimals}f}{interval}")
    return "\n".join(f"{', '.join(shown)}  {signature}" for shown, signature in lines)
