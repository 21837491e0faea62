"""The `manyheads compare` command."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import click

from manyheads.cli.options import PATH, import_option, say, scoring_options
from manyheads.errors import UserError

_OF_FILES_ALONE = {"refs": "--ref", "ref_columns": "--ref-column", "source": "--source", "lang": "--lang"}


@click.command()
@click.argument("runs", nargs=-1, type=PATH, metavar="[RUN_DIR]...")
@click.option(
    "--hyp",
    "hyps",
    type=PATH,
    multiple=True,
    help="Read a system's translations from this file. It may be repeated. The first run or file is the baseline.",
)
@scoring_options
@click.option(
    "--test-set", metavar="NAME", help="Compare the runs on this test set.  [default: on each that they all have]"
)
@click.option(
    "--output",
    type=PATH,
    help="Write an HTML page here, with scores by length and by word frequency, and the sentences that changed most.",
)
@click.option(
    "--frequencies",
    type=PATH,
    help="Count the page's words in this corpus, such as the training data.  [default: in the references]",
)
@import_option
def compare(
    runs: tuple[Path, ...],
    hyps: tuple[Path, ...],
    test_set: str | None,
    output: Path | None,
    frequencies: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Test whether runs or files of translations differ, by a paired bootstrap, and show where they do."""
    from manyheads.metrics import significance
    from manyheads.workflow import comparing, comparison_page, scoring

    if len(runs) + len(hyps) < 2:
        raise UserError("give a run folder or --hyp at least twice: the baseline, then each system to compare with it")
    for key, option in _OF_FILES_ALONE.items():
        if runs and flags[key]:
            raise UserError(f"{option} is not for run folders, which have their own test sets")
    if test_set and not runs:
        raise UserError("--test-set is for run folders")
    if frequencies and not output:
        raise UserError("--frequencies is for the page of --output")
    if output:
        comparison_page.check_page_path(output)
    wanted = scoring.wanted_scores({key: flags.pop(key) for key in ("tokenize", "ter", "metrics")}, "compare")
    corpus = None
    if frequencies:
        corpus = partial(scoring.target_texts, scoring.existing_inputs(frequencies), None, flags["encoding"])

    if runs:
        contests = comparing.contests_of_runs(runs, test_set, wanted)
        contests = comparing.with_files(contests, hyps, flags["hyp_column"], flags["encoding"])
    else:
        contests = {"": scoring.contest_of_files(hyps, wanted=wanted, **flags)}
    comparisons = {name: significance.compare(contest) for name, contest in contests.items()}
    if as_json:
        say(json.dumps(comparisons if runs else comparisons[""]))
    else:
        texts = (f"{name}\n{significance.describe_comparison(each)}".lstrip() for name, each in comparisons.items())
        say("\n\n".join(texts))
    if output:
        comparison_page.write_page(output, contests, comparisons, corpus)
