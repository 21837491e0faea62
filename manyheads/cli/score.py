import json
from pathlib import Path
from typing import Any

import click

from manyheads.cli.options import (
    PATH,
    scoring_options,
)


@click.command()
@click.option("--hyp", type=PATH, required=True, help="The translations.")
@scoring_options
@click.option("--confidence", is_flag=True, help="Add 95% intervals, from 1,000 resamples.")
@click.option(
    "--tokenised", type=click.Choice(["compound-split", "lower-cased"]), help="Add tokenised BLEU, as in papers."
)
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    metavar="NAME",
    help="Add comet, wrong_language, or a MODULE:NAME; may be repeated.",
)
@click.option("--source", type=PATH, help="What was translated, one sentence a line, for COMET.")
def score(hyp: Path, source: Path | None, as_json: bool, **flags: Any) -> None:
    """Score translations with sacreBLEU's BLEU and chrF."""
    from manyheads.config.reading import validate
    from manyheads.config.schema import ScoreConfig
    from manyheads.config.seams import METRICS
    from manyheads.data.corpora.text import read_lines
    from manyheads.launcher.scoring import read_for_scoring
    from manyheads.metrics.base import describe_scores, measure

    for name in flags["metrics"]:
        METRICS.load(name)
    wanted = validate(ScoreConfig, {key: flags.pop(key) for key in ScoreConfig.model_fields}, "score")
    (hypotheses,), references = read_for_scoring([hyp], **flags)
    sources = list(read_lines(source, flags["encoding"])) if source else None
    result = measure(own := ("bleu", "chrf"), hypotheses, references, flags["lang"], wanted, sources)
    names = [name for metric in wanted.metrics_beside(own) for name in metric.cls.scores]
    click.echo(json.dumps(result) if as_json else describe_scores(result, names))
