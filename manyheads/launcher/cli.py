"""The `manyheads` command. Each command imports what it needs, so that `--help` is quick."""

import json
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from manyheads.errors import Failure, Stopped, UserError

if TYPE_CHECKING:
    from manyheads.config.schema import Config
    from manyheads.launcher.job import LocalJob

_PATH = click.Path(path_type=Path)
_COUNT = click.IntRange(min=1)
_AMOUNT = click.FloatRange(min=0, min_open=True)
_overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")


def _options(*decorators: Callable) -> Callable:
    def decorate(command: Callable) -> Callable:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_config_arguments = _options(click.argument("name", metavar="CONFIG"), _overrides, click.pass_obj)
_spread_options = _options(
    click.option("--tensor", type=_COUNT, default=1, help="Split each layer over this many ranks."),
    click.option("--pipeline", type=_COUNT, default=1, help="Split the layers into this many stages."),
    click.option("--data", type=_COUNT, help="Share the sentences among this many copies of the model."),
    click.option("--precision", type=click.Choice(["auto", "fp32", "bf16", "fp16"]), default="auto"),
)


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, context: click.Context) -> None:
        from manyheads.launcher.job import current_job
        from manyheads.launcher.logs import log_to_console

        job = context.obj = current_job()
        log_to_console(job.rank)
        try:
            super().invoke(context)
            job.finish()
        except Failure as failure:
            job.fail(failure)
        except KeyboardInterrupt:
            job.fail(Stopped("Stopped", signal.SIGINT))
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except OSError as error:
            job.fail(UserError(f"{error.filename}: {error.strerror}" if error.filename else str(error)))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="manyheads")
def main() -> None:
    """Train the Transformer of "Attention Is All You Need", from raw text to BLEU.

    CONFIG is a YAML file or the name of a shipped config. Start with: manyheads run quickstart
    """


def _load(name: str, overrides: tuple[str, ...], job: "LocalJob") -> "Config":
    from manyheads.checkpoint.fine_tuning import load_run_config
    from manyheads.launcher.stages import with_planned_layout

    config = load_run_config(name, overrides)
    job.timeout = config.parallel.timeout_seconds
    return with_planned_layout(config, job)


def _say(job: "LocalJob", text: str) -> None:
    if job.rank == 0:
        click.echo(text)


@main.command()
@_config_arguments
def run(job: "LocalJob", name: str, overrides: tuple[str, ...]) -> None:
    """Prepare, train, average and evaluate, skipping what is done."""
    from manyheads.launcher import chain

    _say(job, chain.run(_load(name, overrides, job), job))


@main.command()
@_config_arguments
def prepare(job: "LocalJob", name: str, overrides: tuple[str, ...]) -> None:
    """Turn text into a vocabulary and training shards."""
    from manyheads.data.tasks import TASK_CLASSES
    from manyheads.launcher import stages

    config = _load(name, overrides, job)
    manifest, unit = job.once(lambda: stages.prepare_data(config)), TASK_CLASSES[config.task].unit
    _say(job, f"{config.data_dir} holds {manifest.examples:,} {unit}s and a vocabulary of {manifest.vocab_size:,}")


@main.command()
@_config_arguments
def train(job: "LocalJob", name: str, overrides: tuple[str, ...]) -> None:
    """Train or resume, on ranks started here or by torchrun."""
    from manyheads.launcher import stages

    stages.train(_load(name, overrides, job), job)


@main.command()
@click.argument("run_dir", type=_PATH)
@click.option("--last", type=_COUNT, metavar="N", help="The last N checkpoints.")
@click.option("--best", type=_COUNT, metavar="N", help="The N with the best validation scores.")
def average(run_dir: Path, last: int | None, best: int | None) -> None:
    """Average checkpoints into RUN_DIR/model."""
    from manyheads.checkpoint.average import average
    from manyheads.checkpoint.run_folder import RunFolder

    if last and best:
        raise UserError("give --last or --best, not both")
    choice = (f"average.last={last}", "average.best=null") if last else (f"average.best={best}",) if best else ()
    average(RunFolder(run_dir).read_config(choice))


@main.command()
@click.argument("run_dir", type=_PATH)
@_overrides
@_spread_options
@click.pass_obj
def evaluate(job: "LocalJob", run_dir: Path, overrides: tuple[str, ...], **spread: Any) -> None:
    """Answer and score a run's test sets, into RUN_DIR/scores.json."""
    from manyheads.checkpoint.run_folder import RunFolder
    from manyheads.launcher import chain, translating

    config = RunFolder(run_dir).read_config(overrides)
    _, scores = translating.evaluate(config, translating.Spread(**spread), job)
    _say(job, chain.describe_scores(scores, config.task))


_decoding_options = _options(
    click.argument("models", nargs=-1, required=True, type=_PATH, metavar="MODEL..."),
    click.option("--output", type=_PATH, help="[default: standard output]"),
    click.option("--length-penalty", type=float, help="Its exponent.  [default: the model's]"),
    click.option(
        "--length-penalty-form",
        type=click.Choice(["paper", "power"]),
        help="Of (5 + n) / 6, or of n as in transformers.  [default: the model's]",
    ),
    click.option("--batch-size", type=_COUNT, help="Sentences at once.  [default: the model's]"),
    _spread_options,
)


_prefix_option = click.option("--prefix", help="Text, or a tag, to put before each source.  [default: the model's]")
_beam_option = click.option("--beam", type=_COUNT, help="1 is greedy.  [default: the model's]")
_sampling_options = _options(
    click.option("--temperature", type=_AMOUNT, help="Sample at this temperature, and do not search."),
    click.option("--top-k", type=_COUNT, metavar="K", help="Sample from the K likeliest tokens."),
    click.option("--top-p", type=float, metavar="P", help="Sample from the fewest tokens that hold this probability."),
    click.option("--seed", type=click.IntRange(min=0), help="Of sampling.  [default: 1]"),
)


@main.command()
@click.option("--input", type=_PATH, help="One sentence a line, plain or compressed.  [default: standard input]")
@click.option("--n-best", type=_COUNT, metavar="N", help="Write N lines for each: line number, score, text.")
@_options(_beam_option, _sampling_options, _prefix_option, _decoding_options)
@click.pass_obj
def translate(job: "LocalJob", input: Path | None, n_best: int | None, **flags: Any) -> None:
    """Translate lines with a model folder, a checkpoint or a run folder; or with several, as an ensemble."""
    from manyheads.launcher.streaming import Streaming

    Streaming.of("translate", **flags).translate(input, n_best, job)


@main.command()
@click.option("--prompt", help="Print this text and its continuation.")
@click.option("--input", type=_PATH, help="Or a prompt a line, with \\n for a line break.  [default: standard input]")
@click.option("--max-tokens", "max_extra_tokens", type=_COUNT, help="The most to add.  [default: the model's]")
@_options(_beam_option, _sampling_options, _decoding_options)
@click.pass_obj
def generate(job: "LocalJob", prompt: str | None, input: Path | None, **flags: Any) -> None:
    """Continue prompts with a language model."""
    from manyheads.launcher.streaming import Streaming

    if prompt is not None and (input or not prompt):
        raise UserError("give a --prompt that is not empty, or else --input")
    Streaming.of("generate", **flags).generate(prompt, input, job)


@main.command()
@click.option("--input", type=_PATH, help="A text a line, a table, CoNLL or trees.  [default: standard input]")
@click.option("--column", metavar="NAME|N", help="That holds the text.  [default: found by its name]")
@click.option("--format", help="As a corpus's, such as text or conll.  [default: by the file]")
@click.option("--encoding", help="Of the file.  [default: UTF-8, or as a byte-order mark says]")
@click.option("--scores", is_flag=True, help="Add each answer's log-probability, after a tab.")
@_options(_beam_option, _decoding_options)
@click.pass_obj
def predict(job: "LocalJob", input: Path | None, column: str | None, scores: bool, **flags: Any) -> None:
    """Write each input's label, tags or tree, or fill each <mask> in it."""
    from manyheads.launcher.streaming import Streaming

    reading = {key: flags.pop(key) for key in ("format", "encoding")} | {"columns": column and [column]}
    Streaming.of("predict", **flags).predict(input, reading, scores, job)


@main.command()
@click.option("--source", type=_PATH, help="One sentence a line.")
@click.option("--target", type=_PATH, help="Their translations.")
@click.option("--pairs", type=_PATH, help="Or both in one file, such as a TSV.")
@click.option("--columns", nargs=2, metavar="SOURCE TARGET", help="Names, or numbers from 1.")
@_options(_prefix_option, _decoding_options)
@click.pass_obj
def rescore(
    job: "LocalJob", source: Path | None, target: Path | None, pairs: Path | None, columns: Any, **flags: Any
) -> None:
    """Write each given pair's score, log-probability and tokens, for reranking and filtering."""
    from manyheads.launcher.streaming import Streaming

    if bool(source) != bool(target) or bool(source) == bool(pairs):
        raise UserError("give --source and --target, or else --pairs")
    files = {"path": pairs} if pairs else {"source": source, "target": target}
    Streaming.of("translate", **flags).rescore(files | {"columns": columns}, job)


_scoring_options = _options(
    click.option("--ref", "refs", type=_PATH, required=True, multiple=True, help="A reference; may be repeated."),
    click.option("--lang", required=True, help="The target language, which picks the BLEU tokeniser."),
    click.option("--hyp-column", metavar="NAME|N", help="If the translations are in a table.  [default: the target]"),
    click.option("--ref-column", "ref_columns", metavar="NAME|N", multiple=True, help="Likewise; may be repeated."),
    click.option("--encoding", help="Of all the files.  [default: UTF-8, or as a byte-order mark says]"),
    click.option("--ter", is_flag=True, help="Add the translation edit rate."),
    click.option("--json", "as_json", is_flag=True),
)


@main.command()
@click.option("--hyp", type=_PATH, required=True, help="The translations.")
@_scoring_options
@click.option("--confidence", is_flag=True, help="Add 95% intervals, from 1,000 resamples.")
@click.option(
    "--tokenised", type=click.Choice(["compound-split", "lower-cased"]), help="Add tokenised BLEU, as in papers."
)
def score(hyp: Path, ter: bool, confidence: bool, tokenised: Any, as_json: bool, **files: Any) -> None:
    """Score translations with sacreBLEU's BLEU and chrF."""
    from manyheads.config.schema import ScoreConfig
    from manyheads.launcher.scoring import read_for_scoring
    from manyheads.metrics import bleu as scores

    (hypotheses,), references = read_for_scoring([hyp], **files)
    wanted = ScoreConfig(ter=ter, confidence=confidence, tokenised=tokenised)
    result = scores.score(hypotheses, references, files["lang"], wanted)
    click.echo(json.dumps(result) if as_json else scores.describe(result))


@main.command()
@click.option("--hyp", "hyps", type=_PATH, required=True, multiple=True, help="The baseline, then each other system.")
@_scoring_options
def compare(hyps: tuple[Path, ...], ter: bool, as_json: bool, **files: Any) -> None:
    """Test whether systems differ, by sacreBLEU's paired bootstrap."""
    from manyheads.launcher.scoring import read_for_scoring
    from manyheads.metrics import bleu as scores

    if len(hyps) < 2:
        raise UserError("give --hyp at least twice: the baseline, then each system to compare with it")
    systems, references = read_for_scoring(hyps, **files)
    result = scores.compare(list(zip(map(str, hyps), systems, strict=True)), references, files["lang"], ter)
    click.echo(json.dumps(result) if as_json else scores.describe_comparison(result))


@main.command("import")
@click.argument("name", metavar="NAME_OR_DIR")
@click.option("--output", type=_PATH, required=True, help="The model folder to make.")
@click.option("--prefix", help='Kept as the model\'s own, such as "translate English to German:".')
def import_(name: str, output: Path, prefix: str | None) -> None:
    """Make a model folder from a T5 model of transformers, on the hub or in a folder."""
    from manyheads.interop.t5 import import_t5

    click.echo(import_t5(name, output, prefix))


@main.command()
@click.argument("model", type=_PATH)
@click.option("--format", "target", type=click.Choice(["huggingface", "ctranslate2"]), required=True)
@click.option("--output", type=_PATH, required=True, help="The folder to make.")
@click.option("--precision", type=click.Choice(["fp32", "fp16", "int8"]), default="fp32", help="For CTranslate2.")
def export(model: Path, target: str, output: Path, precision: str) -> None:
    """Write a model for transformers or CTranslate2, and check it there."""
    from manyheads.interop.export import export

    click.echo(export(model, target, output, precision))


@main.command()
@_config_arguments
@click.option("--steps", type=_COUNT, default=10, show_default=True)
def verify(job: "LocalJob", name: str, overrides: tuple[str, ...], steps: int) -> None:
    """Compare a few steps on a layout with one process."""
    from manyheads.launcher.verify import verify

    for line in verify(_load(name, overrides, job), steps, job):
        _say(job, line)


@main.command()
@click.argument("name", metavar="CONFIG")
@_overrides
@click.option("--gpus", type=_COUNT, required=True, help="How many in all.")
@click.option("--gpu", metavar="KIND", help="v100, a100-40gb, a100, l40s, h100, h200 or b200.")
@click.option("--gpu-memory", type=_AMOUNT, metavar="GIB", help="For another kind, or to change this one's.")
@click.option("--gpus-per-node", type=_COUNT, default=8, show_default=True)
@click.option("--link-bandwidth", type=_AMOUNT, metavar="GB/S", help="Within a node.  [default: the GPU's]")
@click.option("--network-bandwidth", type=_AMOUNT, metavar="GB/S", help="Between nodes, for each GPU.  [default: 25]")
@click.option("--json", "as_json", is_flag=True)
def plan(name: str, overrides: tuple[str, ...], gpus: int, as_json: bool, **flags: Any) -> None:
    """Estimate which layouts fit on some GPUs, and which is fastest."""
    from manyheads.checkpoint.fine_tuning import load_run_config
    from manyheads.launcher.planner import plan as report
    from manyheads.launcher.planner.workload import Hardware

    keys = ("gpu", "gpu_memory", "gpus_per_node", "link_bandwidth", "network_bandwidth")
    found = report.plan(load_run_config(name, overrides), Hardware.of(*(flags[key] for key in keys)), gpus)
    click.echo(json.dumps(found) if as_json else report.describe(found))


@main.command()
@click.argument("name", metavar="CONFIG")
@_overrides
@click.option(
    "--rank",
    "ranks",
    type=click.IntRange(min=0),
    multiple=True,
    help="[default: one of the first, middle and last stage]",
)
def rehearse(name: str, overrides: tuple[str, ...], ranks: tuple[int, ...]) -> None:
    """Run one step of ranks of any layout here, on fake tensors."""
    from manyheads.checkpoint.fine_tuning import load_run_config
    from manyheads.launcher.rehearsal import rehearse

    for line in rehearse(load_run_config(name, overrides), ranks):
        click.echo(line)


@main.command()
@click.argument("arguments", nargs=-1, required=True, metavar="CONFIG... [KEY=VALUE]...")
@click.option("--cluster", required=True, metavar="FILE", help="The cluster file.")
@click.option("--nodes", type=_COUNT, help="[default: as last time, or the fewest that hold the layout]")
@click.option(
    "--sweep",
    "sweeps",
    multiple=True,
    metavar="KEY=A,B,...",
    help="A run for each value, or for each entry of a sweep file; may be repeated.",
)
@click.option("--dry-run", is_flag=True, help="Write and print the scripts, and submit nothing.")
@click.option("--force", is_flag=True, help="Submit a layout even if it is estimated not to fit.")
def submit(
    arguments: tuple[str, ...], cluster: str, nodes: int | None, sweeps: tuple[str, ...], dry_run: bool, force: bool
) -> None:
    """Queue a run, or a sweep, on SLURM: from raw text to scores.json."""
    from manyheads.launcher.slurm.cluster import load_cluster
    from manyheads.launcher.slurm.submit import submit
    from manyheads.launcher.slurm.sweep import plan_runs

    click.echo(submit(plan_runs(arguments, sweeps), load_cluster(Path(cluster)), nodes, dry_run, force))


@main.command()
@click.argument("run_dir", type=_PATH)
@click.option("--json", "as_json", is_flag=True)
def status(run_dir: Path, as_json: bool) -> None:
    """Show a run's jobs, progress, restarts and last error."""
    from manyheads.launcher.slurm.status import describe, statuses

    found = statuses(run_dir)
    click.echo("\n".join(map(json.dumps, found)) if as_json else "\n\n".join(map(describe, found)))


@main.command()
@click.argument("run_dir", type=_PATH)
def cancel(run_dir: Path) -> None:
    """End a run's SLURM jobs. Training saves first."""
    from manyheads.launcher.slurm.chain import cancel

    click.echo(cancel(run_dir))
