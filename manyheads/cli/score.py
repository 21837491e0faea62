"""The `manyheads score` command."""

import json
from pathlib import Path
from typing import Any

import click

from manyheads.cli.options import PATH, import_option, say, scoring_options
from manyheads.errors import UserError


@click.command()
@click.option(
    "--hyp", type=PATH, required=True, help="Score the translations, or another task's answers, in this file."
)
@scoring_options
@click.option("--confidence", is_flag=True, help="Add 95% intervals, from 1,000 resamples.")
@click.option(
    "--tokenised", type=click.Choice(["compound-split", "lower-cased"]), help="Add tokenised BLEU, as in papers."
)
@click.option("--document-ids", type=PATH, help="Add document-level BLEU, by this file's id for each line.")
@click.option("--task", metavar="NAME", help="Give the scores of this task.  [default: translation]")
@click.option("--model", type=PATH, help="Add the perplexity of generated text under this language model.")
@import_option
def score(hyp: Path, source: Path | None, task: str | None, model: Path | None, as_json: bool, **flags: Any) -> None:
    """Score translations with sacreBLEU's BLEU and chrF, or another task's answers with its own scores."""
    from manyheads.config.choice import TaskChoice
    from manyheads.config.score import ScoreConfig
    from manyheads.config.seams import TASKS
    from manyheads.metrics.base import describe_scores
    from manyheads.workflow import scoring

    score_config = scoring.wanted_scores({key: flags.pop(key) for key in ScoreConfig.model_fields}, "score")
    task_class = TASKS.load(task) if task else TaskChoice().cls
    if not task_class.metrics and task_class.command != "generate":
        raise UserError(f"task={task} has no answers to score, only its model's probabilities: use manyheads evaluate")
    is_translation = "bleu" in task_class.metrics
    _refuse_options_of_other_tasks(task or str(TaskChoice()), bool(task_class.metrics), is_translation)
    if not task or is_translation:
        result, names = scoring.score_translations(hyp, source, score_config, **flags)
    elif task_class.metrics:
        reading = {"encoding": flags["encoding"], "columns": flags["ref_columns"] or None}
        result, names = scoring.score_answers(task, hyp, flags["refs"], flags["lang"] or "", reading, score_config)
    else:
        result, names = scoring.score_text(hyp, flags["encoding"], model, score_config)
    say(json.dumps(result) if as_json else describe_scores(result, names))


def _refuse_options_of_other_tasks(task: str, has_metrics: bool, is_translation: bool) -> None:
    """Refuse any option on the command line that does not apply to this task."""
    applies = {"model": not has_metrics, "refs": has_metrics, "metrics": has_metrics}
    applies |= dict.fromkeys(("source", "document_ids", "hyp_column", "ter", "tokenised", "confidence"), is_translation)
    context = click.get_current_context()
    for option in context.command.params:
        name = str(option.name)
        if context.params.get(name) and not applies.get(name, True):
            raise UserError(f"{option.opts[0]} is not for --task {task}")
