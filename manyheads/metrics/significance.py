"""Whether systems differ, by a paired bootstrap."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sacrebleu.significance import PairedTest
from tabulate import tabulate

from manyheads.metrics.base import Lines, Metric, title_of
from manyheads.metrics.bleu import RESAMPLES, FromSacreBleu, without_gaps
from manyheads.metrics.contest import Contest

SIGNIFICANCE = 0.05
_GROUPS = 100
_SEED = 12345


class _Result(NamedTuple):
    """One system's score, half the width of its 95% interval, and the p-value of its difference from the baseline's."""

    score: float
    confidence: float
    p_value: float | None


def signature_key(name: str) -> str:
    """Return the key under which a comparison holds the signature of the score of this name."""
    return "signature" if name == "bleu" else f"{name}_signature"


def compare(contest: Contest) -> dict[str, Any]:
    """Score each system, and test each against the first.

    The result has each metric's signature, and under `systems` a row for each with its scores, intervals and p-values.
    """
    rows: list[dict[str, Any]] = [{"system": system.name} for system in contest.systems]
    comparison: dict[str, Any] = {"systems": rows}
    baseline = contest.systems[0]
    for metric in contest.metrics:
        name = metric.scores[0]
        if isinstance(metric, FromSacreBleu):
            signature, results = _by_sentences(contest, metric)
        else:
            signature, results = _by_groups(contest, metric)
        comparison[signature_key(name)] = signature
        for row, system, (score, confidence, p_value) in zip(rows, contest.systems, results, strict=True):
            if p_value and system.lines == baseline.lines:  # sacreBLEU calls that difference significant
                p_value = 1.0
            row |= {name: score, f"{name}_confidence": confidence, f"{name}_p_value": p_value}
    return comparison


def _by_sentences(contest: Contest, metric: FromSacreBleu) -> tuple[str, list[_Result]]:
    """Return the signature and the results of sacreBLEU's own paired bootstrap."""
    systems: list[tuple[str, Lines]] = list(contest.systems)
    signatures, results = PairedTest(systems, {"": metric.metric}, without_gaps(contest.references), "bs", RESAMPLES)()
    ((title, signature),) = signatures.items()
    by_system: Any = results[title]
    return str(signature), [_Result(result.score, float(result.ci), result.p_value) for result in by_system]


def _by_groups(contest: Contest, metric: Metric) -> tuple[str, list[_Result]]:
    """Return the signature and the results of a paired bootstrap of the scores of groups of sentences.

    A metric gives only the score of a whole list. To ask it again for each resample could take hours.
    """
    wholes = [contest.measured(metric, system, range(len(contest))) for system in contest.systems]
    groups = list(_groups_of(len(contest)))
    scores = np.array([[contest.score(metric, system, group) for group in groups] for system in contest.systems])
    draws = np.random.default_rng(_SEED).integers(len(groups), size=(RESAMPLES, len(groups)))
    resampled = scores[:, draws].mean(2)  # [systems, resamples]
    lowest, highest = np.quantile(resampled, [0.025, 0.975], axis=1)
    differences = scores.mean(1) - scores[0].mean()
    by_chance = resampled - resampled[0] - differences[:, None]
    p_values = ((abs(by_chance) >= abs(differences[:, None])).sum(1) + 1) / (RESAMPLES + 1)
    results = [
        _Result(float(whole[metric.scores[0]]), float(high - low) / 2, float(p_value) if place else None)
        for place, (whole, low, high, p_value) in enumerate(zip(wholes, lowest, highest, p_values, strict=True))
    ]
    return f"{wholes[0].get('signature', metric.scores[0])}|bs:{RESAMPLES}|groups:{len(groups)}", results


def _groups_of(size: int) -> Iterator[list[int]]:
    """Yield the indices below `size` in random groups of about one size."""
    shuffled = np.random.default_rng(_SEED).permutation(size)
    return (sorted(group.tolist()) for group in np.array_split(shuffled, min(size, _GROUPS)))


def scores_in(comparison: dict[str, Any]) -> list[str]:
    """Return the names of the scores that a comparison has."""
    return [key.removesuffix("_p_value") for key in comparison["systems"][0] if key.endswith("_p_value")]


def describe_comparison(comparison: dict[str, Any]) -> str:
    """Return what `compare` gives as text: a table of the systems, and then the metrics' signatures."""
    names = scores_in(comparison)

    def cell(row: dict[str, Any], name: str) -> str:
        p_value = row[f"{name}_p_value"]
        if p_value is None:
            verdict = "baseline"
        else:
            star = " *" if p_value < SIGNIFICANCE else ""
            verdict = f"p = {p_value:.3f}{star}"
        return f"{row[name]:.2f} ± {row[f'{name}_confidence']:.2f}  {verdict}"

    rows = [[row["system"], *(cell(row, name) for name in names)] for row in comparison["systems"]]
    return "\n".join(
        [
            tabulate(rows, ["System", *(title_of(name) for name in names)], disable_numparse=True),
            "\n± is the 95% interval. * marks a difference from the baseline, better or worse, with p < 0.05.",
            *(f"{title_of(name)}  {comparison[signature_key(name)]}" for name in names),
        ]
    )
