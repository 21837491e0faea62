"""Scores from sacreBLEU, each with its signature."""

import re
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.metrics.base import Metric
from sacrebleu.significance import PairedTest
from tabulate import tabulate

from manyheads.config.schema import ScoreConfig
from manyheads.config.tasks import TASKS, title_of
from manyheads.data.corpora.languages import language_code
from manyheads.errors import UserError
from manyheads.metrics.tokenised import tokenised_bleu

Lines = Sequence[str]

_RESAMPLES = 1000
_TITLES = {"bleu": "BLEU", "chrf": "chrF", "ter": "TER", "tokenised_bleu": "Tokenised BLEU (not sacreBLEU's)"}
_WRITTEN_AS_CHINESE = ("yue", "wuu", "nan", "hak", "gan", "lzh")
_DEFAULTS = ScoreConfig()


def _code(lang: str) -> str:
    """sacreBLEU picks its tokeniser by the bare code, and takes `zh-CN` or `zho` for a language with spaces."""
    if re.fullmatch(r"[a-z]{2}-(zh|ja|ko|en)|(zh|ja|ko)-(de|fr|es|ru|cs|it|pt)", lang):  # a pair, as sacreBLEU takes
        lang = lang[3:]
    code = language_code(lang.partition(".")[0]) if lang else ""
    return "zh" if code in _WRITTEN_AS_CHINESE else {"jp": "ja", "cn": "zh"}.get(code, code)


def bleu_metric(lang: str) -> BLEU:
    try:
        return BLEU(trg_lang=_code(lang), force=True)
    except RuntimeError:
        raise UserError(f"BLEU for {lang} needs a word segmenter: pip install 'sacrebleu[{_code(lang)}]'") from None


def _metrics(lang: str, ter: bool) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {"bleu": bleu_metric(lang), "chrf": CHRF()}
    has_no_spaces = _code(lang) in ("zh", "ja")
    return metrics | ({"ter": TER(normalized=has_no_spaces, asian_support=has_no_spaces)} if ter else {})


def _signature_key(name: str) -> str:
    return "signature" if name == "bleu" else f"{name}_signature"


def _check_lengths(hypotheses: Lines, references: Sequence[Lines]) -> None:
    if not hypotheses:
        raise UserError("there are no sentences to score")
    if any(len(reference) != len(hypotheses) for reference in references):  # sacreBLEU would score the shortest
        raise UserError(f"{len(hypotheses)} translations, but {[len(lines) for lines in references]} reference lines")


def score(hypotheses: Lines, references: Sequence[Lines], lang: str, wanted: ScoreConfig = _DEFAULTS) -> dict[str, Any]:
    """`references` holds one list for each reference translation."""
    _check_lengths(hypotheses, references)
    scores: dict[str, Any] = {}
    for name, metric in _metrics(lang, wanted.ter).items():
        result = metric.corpus_score(hypotheses, references, _RESAMPLES if wanted.confidence else 1)
        scores |= {name: result.score, _signature_key(name): str(metric.get_signature())}
        if wanted.confidence:
            scores[f"{name}_confidence"] = float(result._ci)  # sacreBLEU offers it rounded, in text, and no other way
    if wanted.tokenised:
        found = tokenised_bleu(hypotheses, references, _code(lang), wanted.tokenised)
        scores["tokenised_bleu"], scores["tokenised_bleu_signature"] = found
    return scores | {"sentences": len(hypotheses)}


def describe(scores: dict[str, Any], task: str = "translation") -> str:
    if task != "translation":
        shown = (
            f"{title_of(name)} {scores[name]:.{3 if 'bits' in name else 2}f}"
            for name in TASKS[task].scores
            if name in scores
        )
        return f"{', '.join(shown)}  {scores['signature']}"
    lines = []
    for name, title in _TITLES.items():
        if name in scores:
            interval = f" ± {scores[f'{name}_confidence']:.2f}" if f"{name}_confidence" in scores else ""
            lines.append(f"{title} {scores[name]:.2f}{interval}  {scores[_signature_key(name)]}")
    return "\n".join(lines)


def compare(systems: Sequence[tuple[str, Lines]], references: Sequence[Lines], lang: str, ter: bool) -> dict[str, Any]:
    """sacreBLEU's paired bootstrap of each named system against the first."""
    for _, hypotheses in systems:
        _check_lengths(hypotheses, references)
    metrics = _metrics(lang, ter)
    signatures, results = PairedTest(list(systems), metrics, references, "bs", _RESAMPLES)()
    rows: list[dict[str, Any]] = [{"system": name} for name, _ in systems]
    comparison: dict[str, Any] = {"systems": rows}
    for name, (title, signature) in zip(metrics, signatures.items(), strict=True):
        comparison[_signature_key(name)] = str(signature)
        found: Any = results[title]
        for row, result, (_, hypotheses) in zip(rows, found, systems, strict=True):
            # sacreBLEU calls the difference between two equal outputs significant.
            p_value = 1.0 if result.p_value and list(hypotheses) == list(systems[0][1]) else result.p_value
            row |= {name: result.score, f"{name}_confidence": float(result.ci), f"{name}_p_value": p_value}
    return comparison


def describe_comparison(comparison: dict[str, Any]) -> str:
    names = [name for name in _TITLES if _signature_key(name) in comparison]

    def cell(row: dict[str, Any], name: str) -> str:
        p_value = row[f"{name}_p_value"]
        verdict = "baseline" if p_value is None else f"p = {p_value:.3f}{' *' * (p_value < 0.05)}"
        return f"{row[name]:.2f} ± {row[f'{name}_confidence']:.2f}  {verdict}"

    rows = [[row["system"], *(cell(row, name) for name in names)] for row in comparison["systems"]]
    return "\n".join(
        [
            tabulate(rows, ["System", *(_TITLES[name] for name in names)], disable_numparse=True),
            "\n± is the 95% interval. * marks a difference from the baseline, better or worse, with p < 0.05.",
            *(f"{_TITLES[name]}  {comparison[_signature_key(name)]}" for name in names),
        ]
    )
