"""Whether systems differ, by sacreBLEU's paired bootstrap."""

from collections.abc import Sequence
from typing import Any

from sacrebleu.significance import PairedTest
from tabulate import tabulate

from manyheads.config.score import ScoreConfig
from manyheads.metrics.base import Lines, check_lengths, title_of
from manyheads.metrics.bleu import RESAMPLES, without_gaps


def _signature_key(name: str) -> str:
    """Return the key under which a comparison holds this metric's signature."""
    return "signature" if name == "bleu" else f"{name}_signature"


def compare(
    systems: Sequence[tuple[str, Lines]], references: Sequence[Lines], lang: str, wanted: ScoreConfig
) -> dict[str, Any]:
    """Score each named system's translations, and test each against the first by sacreBLEU's paired bootstrap.

    The result has each metric's signature, and under `systems` a row for each with its scores, intervals and p-values.
    """
    for _, hypotheses in systems:
        check_lengths(hypotheses, references)
    metrics = {}
    for choice in wanted.metrics_beside(("bleu", "chrf")):
        metric = choice.build(lang, wanted)
        metric.check_references(references)
        metrics[choice.name] = metric.metric
    signatures, results = PairedTest(list(systems), metrics, without_gaps(references), "bs", RESAMPLES)()
    rows: list[dict[str, Any]] = [{"system": name} for name, _ in systems]
    comparison: dict[str, Any] = {"systems": rows}
    for name, (title, signature) in zip(metrics, signatures.items(), strict=True):
        comparison[_signature_key(name)] = str(signature)
        by_system: Any = results[title]
        for row, result, (_, hypotheses) in zip(rows, by_system, systems, strict=True):
            # sacreBLEU calls the difference between two equal outputs significant.
            p_value = 1.0 if result.p_value and list(hypotheses) == list(systems[0][1]) else result.p_value
            row |= {name: result.score, f"{name}_confidence": float(result.ci), f"{name}_p_value": p_value}
    return comparison


def describe_comparison(comparison: dict[str, Any]) -> str:
    """Return what `compare` gives as text: a table of the systems, and then the metrics' signatures."""
    names = [name for name in ("bleu", "chrf", "ter") if _signature_key(name) in comparison]

    def cell(row: dict[str, Any], name: str) -> str:
        p_value = row[f"{name}_p_value"]
        if p_value is None:
            verdict = "baseline"
        else:
            star = " *" if p_value < 0.05 else ""
            verdict = f"p = {p_value:.3f}{star}"
        return f"{row[name]:.2f} ± {row[f'{name}_confidence']:.2f}  {verdict}"

    rows = [[row["system"], *(cell(row, name) for name in names)] for row in comparison["systems"]]
    return "\n".join(
        [
            tabulate(rows, ["System", *(title_of(name) for name in names)], disable_numparse=True),
            "\n± is the 95% interval. * marks a difference from the baseline, better or worse, with p < 0.05.",
            *(f"{title_of(name)}  {comparison[_signature_key(name)]}" for name in names),
        ]
    )
