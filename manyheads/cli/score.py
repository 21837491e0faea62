import json
from pathlib import Path
from typing import Any

import click

from manyheads.cli.options import PATH, import_option, say, scoring_options
from manyheads.errors import UserError


@click.command()
@click.option("--hyp", type=PATH, required=True, help="The translations, or another task's answers.")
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
    help="Add one, such as comet or a MODULE:NAME; may be repeated.",
)
@click.option("--source", type=PATH, help="What was translated, one sentence a line, for COMET.")
@click.option("--task", metavar="NAME", help="Whose scores to give.  [default: translation]")
@click.option("--model", type=PATH, help="A language model, to add the perplexity of generated text.")
@import_option
def score(hyp: Path, source: Path | None, task: str | None, model: Path | None, as_json: bool, **flags: Any) -> None:
    """Score translations with sacreBLEU's BLEU and chrF, or another task's answers with its own scores."""
    from manyheads.config.choice import TaskChoice
    from manyheads.config.reading import validate
    from manyheads.config.score import ScoreConfig
    from manyheads.config.seams import METRICS, TASKS
    from manyheads.metrics.base import describe_scores
    from manyheads.workflow import scoring

    for name in flags["metrics"]:
        METRICS.load(name)
    wanted = validate(ScoreConfig, {key: flags.pop(key) for key in ScoreConfig.model_fields}, "score")
    cls = TASKS.load(task) if task else TaskChoice().cls
    if not cls.metrics and cls.command != "generate":
        raise UserError(f"task={task} has no answers to score, only its model's probabilities: use manyheads evaluate")
    is_translation = "bleu" in cls.metrics
    suits = {"model": not cls.metrics} | dict.fromkeys(("refs", "metrics"), bool(cls.metrics))
    suits |= dict.fromkeys(("source", "hyp_column", "ter", "tokenised", "confidence"), is_translation)
    context = click.get_current_context()
    for option in context.command.params:
        if context.params.get(str(option.name)) and not suits.get(str(option.name), True):
            raise UserError(f"{option.opts[0]} is not for --task {task or TaskChoice()}")
    if not task or is_translation:
        result, names = scoring.score_translations(hyp, source, wanted, **flags)
    elif cls.metrics:
        reading = {"encoding": flags["encoding"], "columns": flags["ref_columns"] or None}
        result, names = scoring.score_answers(task, hyp, flags["refs"], flags["lang"] or "", reading, wanted)
    else:
        result, names = scoring.score_text(hyp, flags["encoding"], model, wanted)
    say(json.dumps(result) if as_json else describe_scores(result, names))
