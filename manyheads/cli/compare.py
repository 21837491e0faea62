import json
from pathlib import Path
from typing import Any

import click

from manyheads.cli.options import (
    PATH,
    say,
    scoring_options,
)
from manyheads.errors import UserError


@click.command()
@click.option("--hyp", "hyps", type=PATH, required=True, multiple=True, help="The baseline, then each other system.")
@scoring_options
def compare(hyps: tuple[Path, ...], tokenize: str | None, ter: bool, as_json: bool, **files: Any) -> None:
    """Test whether systems differ, by sacreBLEU's paired bootstrap."""
    from manyheads.config.reading import validate
    from manyheads.config.score import ScoreConfig
    from manyheads.metrics import significance
    from manyheads.workflow.scoring import read_for_scoring

    if len(hyps) < 2:
        raise UserError("give --hyp at least twice: the baseline, then each system to compare with it")
    wanted = validate(ScoreConfig, {"tokenize": tokenize, "ter": ter}, "compare")
    systems, references = read_for_scoring(hyps, **files)
    result = significance.compare(list(zip(map(str, hyps), systems, strict=True)), references, files["lang"], wanted)
    say(json.dumps(result) if as_json else significance.describe_comparison(result))
