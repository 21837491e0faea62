"""The stages of a run, as the command line chains them. Heavy libraries are imported only where needed."""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from manyheads.backends import fp8
from manyheads.backends.choice import first_gpu, gpu_count
from manyheads.checkpoint.completion import is_trained
from manyheads.checkpoint.fine_tuning import starting_tokenizer
from manyheads.checkpoint.length import with_steps_of_epochs
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.retention import saved_progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.checks import check_parts
from manyheads.config.resolved import DataSpec
from manyheads.config.schema import Config
from manyheads.config.score import DOCUMENT_BLEU
from manyheads.data.corpora.corpus import Corpus, evaluation_corpora, training_corpora, validation_corpora
from manyheads.data.manifest import MANIFEST_FILE, VALID_FILE, HeldOut, Manifest
from manyheads.data.prepare.data_folder import PreparedOtherwise, prepare
from manyheads.data.tokenizers.base import TOKENIZER_FILE
from manyheads.errors import Failure, RankCrashed, Stopped, UserError
from manyheads.planner.hardware import Hardware
from manyheads.planner.search import layers_within_budget, settle_auto
from manyheads.ranks.job import LocalJob
from manyheads.ranks.layout import Layout, check_sizes, choose_layout, cpu_model_bytes
from manyheads.ranks.logs import log_to_file
from manyheads.ranks.machine import reuse_freed_memory
from manyheads.training.trackers import check_trackers
from manyheads.wording import plural
from manyheads.workers import ONE_WORKER, Workers
from manyheads.workflow.model_work import check_models_are_the_same, do_pending
from manyheads.workflow.settings import (
    check_freeze,
    check_further_arrays,
    check_groups,
    check_languages,
    check_tags,
    check_warm_up,
)

if TYPE_CHECKING:
    from manyheads.parallel.grid import Grid

log = logging.getLogger(__name__)

TRAINING_MODULES = ("manyheads.training.start", "manyheads.training.callbacks.tracking", "accelerate", "torch._dynamo")


def check_run(config: Config) -> Path | None:
    """Check all that can be known before any data is read. Return the file of the tokenizer to use, if one is given."""
    RunFolder(config.run_dir).check_can_hold(config)
    check_parts(config)
    check_trackers(config.train.trackers)
    if config.train.fp8:
        fp8.check_is_installed()
    held_out = _held_out_corpora(config.resolved_data)
    for metric in config.score.metrics_beside(config.task.cls.metrics):
        for lang in {config.data.target_lang, *(corpus.languages[1] for corpus in held_out)}:
            metric.build(lang or "", config.score)
    check_warm_up(config)
    check_groups(config)
    return _check_start(config, held_out)


def _check_start(config: Config, held_out: list[Corpus]) -> Path | None:
    """Check the tags, and any model that the run starts from. Return the tokenizer's file, if one is given."""
    run = RunFolder(config.run_dir)
    if config.train.init_from is None:
        if not run.steps():
            check_tags(config.data, held_out, None)
        named = config.data.tokenizer
        prepared = config.data_dir / TOKENIZER_FILE
        return prepared if named and not named.exists() and prepared.exists() else named
    if config.data.tokenizer:
        raise UserError("train.init_from brings its own tokenizer: leave data.tokenizer out")
    if run.steps():  # the run no longer depends on where it started
        prepared = config.data_dir / TOKENIZER_FILE
        return prepared if prepared.exists() else ModelFolder.find(run.path).tokenizer_file
    start = ModelFolder.find(config.train.init_from)
    check_tags(config.data, held_out, start)
    check_languages(config.data.prefix, [*training_corpora(config.resolved_data), *held_out], start)
    check_freeze(config, start)
    start.weights.verify()
    return starting_tokenizer(config.train, start)


def _held_out_corpora(data: DataSpec) -> list[Corpus]:
    return [*validation_corpora(data), *evaluation_corpora(data).values()]


def prepare_data(config: Config, workers: Workers = ONE_WORKER) -> Manifest:
    """Check the run, and prepare the data of every phase that is still to come.

    Return the first data's manifest, whose vocabulary they all have.
    """
    done = workers.once(RunFolder(config.run_dir).last_step)
    tokenizer = workers.once(partial(check_run, config))
    is_settled = done or config.resolved_data.reference  # the vocabulary, by a checkpoint or by a reference model
    may_grow = bool(config.train.init_from) and not is_settled
    coming = config.after(done)
    is_past = all(phase.data_dir != config.data_dir for phase in coming)
    if not (is_past and workers.once((config.data_dir / MANIFEST_FILE).exists)):
        with advice_on_other_data(config):
            prepare(config.resolved_data, config.data_dir, tokenizer, may_grow, workers)
            if not done:  # a run that has begun keeps its data, whatever becomes of those models
                workers.once(lambda: check_models_are_the_same(config, Manifest.of(config.data_dir)))
    manifest = workers.once(partial(Manifest.of, config.data_dir))
    with_other_data = {phase.data_dir: phase for phase in coming if phase.data_dir != config.data_dir}
    for phase in with_other_data.values():
        labels = phase.data.labels or (manifest.labels if "data.labels" in phase.task.cls.accepts else None)
        data = phase.resolved_data.unmixed.model_copy(update={"labels": labels})
        with advice_on_other_data(phase):
            prepare(data, phase.data_dir, config.data_dir / TOKENIZER_FILE, workers=workers)
    if config.phases:
        workers.once(partial(_check_sizes_of_phases, coming))
    for phase in coming:
        check_further_arrays(phase, manifest.further_arrays)
    workers.once(partial(check_same_data, config))
    workers.once(partial(_check_has_its_score, config))
    return manifest


def _check_has_its_score(config: Config) -> None:
    """Refuse to rank checkpoints by document-level BLEU if the validation sets have no documents."""
    if config.train.best_by != DOCUMENT_BLEU:
        return
    if not (config.data.valid and HeldOut.read(config.data_dir / VALID_FILE).documents):
        raise UserError(f"train.best_by={DOCUMENT_BLEU} needs a data.valid that says which sentences belong together")


def _check_sizes_of_phases(phases: list[Config]) -> None:
    """Run `check_sizes` on each phase's config, with that phase's own data."""
    manifests = {folder: Manifest.of(folder) for folder in {phase.data_dir for phase in phases}}
    for phase in phases:
        check_sizes(phase, manifests[phase.data_dir])


def try_metrics(config: Config) -> None:
    """Have each metric fetch what it needs and see its references, so that no fault waits for the end of training."""
    for metric in config.score.metrics:
        metric.build(config.data.target_lang or "", config.score).fetch()
    config.train.loss.build(config.train).fetch(config)
    if not (config.score.ter or config.score.tokenised or config.score.metrics):
        return
    for corpus in _held_out_corpora(config.resolved_data):
        if corpus.task.target_is_text and not corpus.missing_files():
            references = corpus.held_out().references
            for metric in config.score.metrics_beside(config.task.cls.metrics):
                metric.build(corpus.languages[1] or "", config.score).check_references(references)


@contextmanager
def advice_on_other_data(config: Config) -> Iterator[None]:
    """Turn a `PreparedOtherwise` from the block into a `UserError` that says what to do with the old data."""
    try:
        yield
    except PreparedOtherwise as error:
        data = config.data
        fingerprint = Manifest.of(config.data_dir).fingerprint
        places = "data.dir and data.store" if data.store else "data.dir"
        if any(saved.data_fingerprint == fingerprint for saved in saved_progress(RunFolder(config.run_dir)).values()):
            also = f", {places}" if data.dir or data.store else ""
            advice = (
                "Keep it, since this run's checkpoints need it. To go on with the run, undo the change. To go on with "
                "other weights, or with corpora under other names, add --change. To train on "
                f"the new data from these weights, set another run_dir{also}"
                f" and train.init_from={config.run_dir}"
            )
        elif data.dir or data.store:
            advice = f"Other runs may need it, so set another {places}"
        else:
            advice = "This run has no checkpoint that needs it: remove it, unless another run does"
        raise UserError(f"{error}. {advice}") from None


def check_same_data(config: Config) -> None:
    """Refuse a run whose checkpoints were trained on other data than is now prepared for their steps."""
    for step, progress in saved_progress(RunFolder(config.run_dir)).items():
        folder = config.at(step).data_dir
        if (folder / MANIFEST_FILE).exists() and progress.data_fingerprint != Manifest.of(folder).fingerprint:
            raise UserError(
                f"{config.run_dir} was trained on other prepared data: data.train, data.valid or the tokenizer has "
                f"changed. For a new run set another run_dir, and add train.init_from={config.run_dir} "
                "for these weights"
            )


def with_planned_layout(config: Config, job: LocalJob) -> Config:
    """Return the config with `parallel: auto` settled for the GPUs at hand, and set the job's timeout.

    Planning prepares the data first, if need be. On a CPU there is nothing to plan beyond `data: auto`.
    """
    job.timeout = config.parallel.timeout_seconds
    if not config.parallel.auto:
        return config
    gpus = job.once(gpu_count)
    if not gpus:
        return config
    if not job.once((config.data_dir / MANIFEST_FILE).exists):
        job.once(partial(prepare_data, config))  # the plan is better for knowing the sentences' lengths
    return job.once(lambda: settle_auto(config, Hardware.of(*first_gpu(), gpus), job.ranks or gpus))


def prepare_and_choose_layout(config: Config, job: LocalJob) -> Layout:
    """Prepare the run's data, and return the layout of ranks to train on."""
    gpus = 0 if job.ranks else gpu_count()
    job.once(partial(choose_layout, config, None, job.ranks, gpus))  # a bad layout need not wait for the data
    return choose_layout(config, job.once(partial(prepare_data, config)), job.ranks, gpus)


def layers_to_recompute(config: Config, layout: Layout, job: LocalJob) -> Collection[int]:
    """Return the numbers of the layers that `parallel.activation_gib` calls for, on the device at hand."""
    if not config.parallel.activation_gib:
        return ()

    def choose() -> Collection[int]:
        gpu = Hardware.of(*first_gpu(), 1).gpu if gpu_count() else None
        return layers_within_budget(config, layout.data, gpu)

    return job.once(choose)


def train(config: Config, job: LocalJob) -> Layout:
    """Prepare the data, train on the job's ranks unless the run is already done, and return their layout."""
    do_pending(config, job)
    config = with_planned_layout(config, job)
    layout = prepare_and_choose_layout(config, job)
    if config.train.epochs:
        config = job.once(partial(with_steps_of_epochs, config))
        log.info("train.epochs=%g takes %s", config.train.epochs, plural(config.train.steps, "step"))
    recomputed = layers_to_recompute(config, layout, job)
    if job.once(partial(_settle_if_trained, config)):
        return layout
    if not job.once(RunFolder(config.run_dir).steps):
        job.once(partial(try_metrics, config))
    try:
        job.on_ranks(partial(_train_rank, config, recomputed, job.ranks is not None), layout, TRAINING_MODULES)
    except Failure as failure:
        if not isinstance(failure, UserError) and (job.rank == 0 or isinstance(failure, RankCrashed)):
            _note_in_log(config.run_dir, failure)
        raise
    return layout


def _settle_if_trained(config: Config) -> bool:
    """Return whether the run is already trained. If it is, record the config in its folder, and log that."""
    if not is_trained(config):
        return False
    run = RunFolder(config.run_dir)
    with run.lease():
        run.write_config(config)
    log.info("Training is done, at step %d", run.steps()[-1])
    return True


def _train_rank(config: Config, recomputed: Collection[int], check_nodes: bool, grid: "Grid") -> None:
    """Run one rank's training, with its log in the run's folder. `check_nodes` runs the preflight checks first."""
    from manyheads.ranks import preflight
    from manyheads.training.start import train

    if grid.backend.on_host:
        reuse_freed_memory(cpu_model_bytes(config))
    with log_to_file(config.run_dir / "logs" / "train.log"):
        if check_nodes:
            preflight.check_nodes(grid, config.run_dir)
        train(config, grid, recomputed)


def _note_in_log(run_dir: Path, failure: Failure) -> None:
    """Add to the run's `train.log` why training ended, if that file can be written."""
    level = "INFO" if isinstance(failure, Stopped) else "ERROR"
    with suppress(OSError), (run_dir / "logs" / "train.log").open("a", encoding="utf-8") as file:
        file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {level} {failure}\n")
