"""Whether systems differ, by sacreBLEU's paired bootstrap."""

from collections.abc import Sequence
from typing import Any

from sacrebleu.significance import PairedTest
from tabulate import tabulate

from manyheads.config.score import ScoreConfig
from manyheads.metrics.base import Lines, check_lengths, title_of
from manyheads.metrics.bleu import RESAMPLES, without_gaps


def _signature_key(name: str) -> str:
    return "signature" if name == "bleu" else f"{name}_signature"


def compare(
    systems: Sequence[tuple[str, Lines]], references: Sequence[Lines], lang: str, wanted: ScoreConfig
) -> dict[str, Any]:
    """sacreBLEU's paired bootstrap of each named system against the first."""
    for _, hypotheses in systems:
        check_lengths(hypotheses, references)
    metrics = {}
    for choice in wanted.metrics_beside(("bleu", "chrf")):
        (ours := choice.build(lang, wanted)).check_references(references)
        metrics[choice.name] = ours.metric
    signatures, results = PairedTest(list(systems), metrics, without_gaps(references), "bs", RESAMPLES)()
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
    names = [name for name in ("bleu", "chrf", "ter") if _signature_key(name) in comparison]

    def cell(row: dict[str, Any], name: str) -> str:
        p_value = row[f"{name}_p_value"]
        verdict = "baseline" if p_value is None else f"p = {p_value:.3f}{' *' if p_value < 0.05 else ''}"
        return f"{row[name]:.2f} ± {row[f'{name}_confidence']:.2f}  {verdict}"

    rows = [[row["system"], *(cell(row, name) for name in names)] for row in comparison["systems"]]
    return "\n".join(
        [
            tabulate(rows, ["System", *(title_of(name) for name in names)], disable_numparse=True),
            "\n± is the 95% interval. * marks a difference from the baseline, better or worse, with p < 0.05.",
            *(f"{title_of(name)}  {comparison[_signature_key(name)]}" for name in names),
        ]
    )
