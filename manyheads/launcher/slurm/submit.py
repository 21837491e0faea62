"""`manyheads submit`: check all that can be checked, then queue the whole chain or none of it."""

from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path
from shlex import quote
from shutil import which

from manyheads.checkpoint.completion import is_trained
from manyheads.checkpoint.damage import check_can_resume
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.test_sets import read_test_sets
from manyheads.config.corpora import Sampled, Translated
from manyheads.config.resolved import DataSpec
from manyheads.config.run_record import write_record
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import training_corpora, validation_corpora
from manyheads.data.corpora.tokenised import SAMPLE_LINES
from manyheads.data.manifest import MANIFEST_FILE, Manifest
from manyheads.data.prepare.data_folder import check_inputs, check_prepared, fetch_prepared
from manyheads.errors import UserError
from manyheads.fitting.fitter import Fitter
from manyheads.fitting.machine import Machine
from manyheads.launcher.slurm.alerts import check_addresses
from manyheads.launcher.slurm.chain import Chain, queue_held
from manyheads.launcher.slurm.cluster import Cluster
from manyheads.launcher.slurm.commands import call
from manyheads.launcher.slurm.scripts import DEFERRED_CONFIG, Scripts
from manyheads.launcher.slurm.sweep import Runs
from manyheads.lease import Lease
from manyheads.planner.forecast import announce_forecast
from manyheads.planner.hardware import Hardware
from manyheads.planner.search import check_fits, settle_auto
from manyheads.ranks.layout import choose_layout
from manyheads.workflow.model_work import check_models_are_the_same, configs_needed, pending
from manyheads.workflow.stages import advice_on_other_data, check_run, check_same_data, try_metrics

_QUICK_TO_READ_BYTES = 64 << 20  # larger training text is left to the prepare job, to spare the login node


def submit(runs: Runs, cluster: Cluster, nodes: int | None, dry_run: bool, force: bool) -> str:
    """Check the runs, write their configs and batch scripts, queue the jobs, and return a message for the user.

    Other runs whose models these need are submitted first. With `dry_run` nothing is queued, and the message has the
    scripts. With `force`, a layout is submitted even if it is estimated not to fit.
    """
    check_addresses(cluster.alerts)
    nodes = nodes or _usual_nodes(runs.folder, runs.configs[0], cluster)
    unplanned = [config for config in runs.configs if not config.parallel.auto]  # the planner checks its own choices
    runs = runs._replace(configs=[_planned(config, cluster, nodes) for config in runs.configs])
    defers_config = dry_run and any(RunFolder(config.run_dir).has_weights for config in runs.configs)
    scripts = Scripts(runs, cluster, nodes, defers_config)
    is_prepared = _check(runs, nodes * cluster.ranks, cluster.hardware, [] if force else unplanned, dry_run)
    untrained = [config for config in runs.configs if not is_trained(config)]
    if untrained:
        announce_forecast(untrained[0], len(untrained))
    for config in untrained:
        check_can_resume(RunFolder(config.run_dir))
    others = configs_needed(runs.configs[0], fitter_for(cluster, nodes))
    has_model_work = bool(pending(runs.configs[0]))
    needed = {
        "translate": has_model_work,
        "prepare": not is_prepared,
        "train": untrained or not is_prepared,
        "evaluate": True,
    }
    texts = {stage: scripts.render(stage) for stage, is_needed in needed.items() if is_needed}
    paths = {stage: runs.folder / "slurm" / f"{stage}.sbatch" for stage in texts}
    scripts.check_may_write(paths.values())
    if not dry_run:
        for text in texts.values():
            call("sbatch", "--test-only", stdin=text, options=scripts.options)

    said = []
    for other in others:
        if _last_job(other.run_dir) or (is_trained(other) and (other.run_dir / "model").exists()):
            continue
        message = submit(Runs(other.run_dir, [other]), cluster, nodes, dry_run, force)
        said.append(f"{other.run_dir}: {message}")
    (runs.folder / "slurm").mkdir(parents=True, exist_ok=True)
    with Lease(runs.folder / "slurm" / ".lease", wait=True):
        if not dry_run or which("squeue"):
            _refuse_if_active(runs)
        _write_configs(runs, defers_config)
        scripts.write({paths[stage]: text for stage, text in texts.items()})
        if dry_run:
            return "\n".join([*said, *(f"==> {paths[stage]} <==\n{text}" for stage, text in texts.items())])
        last_jobs = [_last_job(other.run_dir) for other in others]
        jobs = _queue(runs, scripts, paths, after_jobs=[job for job in last_jobs if job])
    queued = ", ".join(f"{stage} as job {job}" for stage, job in jobs.items())
    return "\n".join([*said, f"Queued {queued}.\nTo follow it: manyheads status {quote(str(runs.folder))}"])


def _last_job(run_dir: Path) -> str | None:
    """Return the id of a run's last job that is queued or running, or None if there is none or no `squeue` to ask."""
    chain = Chain.of(run_dir)
    if not (chain and which("squeue")):
        return None
    jobs = [job for _, job, _ in chain.active()]
    return jobs[-1] if jobs else None


def fitter_for(cluster: Cluster, nodes: int | None) -> Fitter:
    """Return the fitter for runs on this many of the cluster's nodes, which are not like the one that submits them."""

    def machine_for(config: Config, _: int | None) -> Machine:
        count = nodes or _usual_nodes(config.run_dir, config, cluster)
        if not cluster.gpus_per_node:
            return Machine.of_cores(count * (cluster.cpus_per_node or cluster.ranks))
        if cluster.hardware is None:
            raise UserError("train.minutes fits the model to the GPUs: set gpu or gpu_memory in the cluster file")
        return Machine.of_gpus(cluster.hardware.gpu, count * cluster.gpus_per_node)

    return Fitter(machine_for)


def _usual_nodes(folder: Path, config: Config, cluster: Cluster) -> int:
    """Return the nodes of the folder's last submission, or else the fewest that hold the config's layout."""
    if previous := Chain.of(folder):
        return previous.nodes
    parallel = config.parallel
    data = 1 if parallel.data == "auto" else parallel.data
    ranks = parallel.ranks_an_example * data
    return -(-ranks // cluster.ranks)  # rounded up


def _planned(config: Config, cluster: Cluster, nodes: int) -> Config:
    """Return the config with `parallel: auto` settled for this many nodes, if it asks for that and they have GPUs."""
    if not (config.parallel.auto and cluster.gpus_per_node):
        return config
    if cluster.hardware is None:
        raise UserError("parallel=auto needs to know the GPUs: set gpu or gpu_memory in the cluster file")
    return settle_auto(config, cluster.hardware, nodes * cluster.ranks)


def _check(runs: Runs, ranks: int, hardware: Hardware | None, must_fit: list[Config], dry_run: bool) -> bool:
    """Refuse runs that cannot work, and those of `must_fit` that will not fit. Return whether all data is prepared."""
    _check_folder(runs)
    manifest, unprepared = _check_data(runs)
    for config in runs.configs:
        if manifest:
            check_same_data(config)
        layout = choose_layout(config, manifest, ranks)
        if hardware and config in must_fit:
            check_fits(config, hardware, layout.data)
    if not dry_run:  # this downloads: compute nodes often cannot
        for config in runs.configs:
            read_test_sets(config)
        by_scoring = {config.score.model_dump_json(): config for config in runs.configs}
        for config in by_scoring.values():
            try_metrics(config)
        for config in unprepared:
            _read_text(config.resolved_data)
    return not unprepared


def _check_folder(runs: Runs) -> None:
    """Refuse a sweep in the folder of a single run, and a single run in the folder of a sweep."""
    if runs.is_sweep:
        if RunFolder(runs.folder).config_file.exists():
            raise UserError(f"{runs.folder} holds a single run: give the sweep a run_dir of its own")
        return
    chain = Chain.of(runs.folder)
    if chain and chain.members:
        raise UserError(
            f"{runs.folder} holds a sweep: submit it with the same configs and --sweep, or set another run_dir"
        )


def _check_data(runs: Runs) -> tuple[Manifest | None, list[Config]]:
    """Check each run's config, fetch any prepared data, and check that data or else the inputs to prepare it from.

    Return the first run's manifest if its data is prepared, and a config for each data folder that is not.
    """
    first = runs.configs[0]
    tokenizers = [check_run(config) for config in runs.configs]
    fetch_prepared(first.resolved_data, first.data_dir)
    coming = {}  # the configs of the phases that are yet to be trained, by their data's folder
    for config in runs.configs:
        for phase in config.after(RunFolder(config.run_dir).last_step()):
            coming[phase.data_dir] = phase
    by_folder = {first.data_dir: first} | coming
    unprepared = [config for folder, config in by_folder.items() if not (folder / MANIFEST_FILE).exists()]
    manifest = None
    if (first.data_dir / MANIFEST_FILE).exists():
        with advice_on_other_data(first):
            if first.data_dir in coming:
                manifest = check_prepared(first.resolved_data, first.data_dir, tokenizers[0])
            else:
                manifest = Manifest.of(first.data_dir)
            if not RunFolder(first.run_dir).steps():
                check_models_are_the_same(first, manifest)
    for config in unprepared:
        check_inputs(config.resolved_data, config.data_dir)
    return manifest, unprepared


def _read_text(data: DataSpec) -> None:
    """Read through each small training and validation corpus, and check languages, so that faults show up now."""
    for corpus in [*training_corpora(data), *validation_corpora(data)]:
        if isinstance(corpus.entry, Sampled):
            corpus = corpus.given
        if corpus.size() < _QUICK_TO_READ_BYTES:
            if isinstance(corpus.entry, Translated):
                deque(corpus.texts_to_translate(), maxlen=0)
            else:
                deque(corpus.rows(), maxlen=0)
        if not isinstance(corpus.entry, Translated):
            corpus.check_languages(list(islice(corpus.rows(), SAMPLE_LINES)))


def _refuse_if_active(runs: Runs) -> None:
    """Refuse to submit while the folder, or any of its runs, has a job that is queued or running."""
    for folder in dict.fromkeys([runs.folder, *(config.run_dir for config in runs.configs)]):
        chain = Chain.of(folder)
        active = chain.active() if chain else []
        if active:
            stage, job, state = active[0]
            raise UserError(
                f"{folder} is already queued or running: its {stage} job {job} is {state.state}. "
                f"Wait, or end it with: manyheads cancel {quote(str(folder))}"
            )


def _write_configs(runs: Runs, defers_config: bool) -> None:
    """Make the folders that the jobs need, and write each run's config: if deferred, aside for a script to adopt."""
    (runs.folder / "logs").mkdir(exist_ok=True)  # SLURM fails a job whose log folder is missing
    for config in runs.configs:
        run = RunFolder(config.run_dir)
        (run / "slurm").mkdir(parents=True, exist_ok=True)
        if defers_config:
            write_record(config, run.path, DEFERRED_CONFIG)
        else:
            with run.lease():
                run.write_config(config)


def _queue(runs: Runs, scripts: Scripts, paths: dict[str, Path], after_jobs: list[str]) -> dict[str, str]:
    """Queue the scripts to follow `after_jobs`, record the chain, release it, and return the job ids by stage.

    If anything fails on the way, the jobs that were queued are cancelled.
    """
    chain = Chain(
        name=scripts.name,
        nodes=scripts.nodes,
        save_seconds=scripts.cluster.save_seconds,
        jobs={},
        logs="logs",
        folder=str(runs.folder),
        members=[config.run_dir.name for config in runs.configs if runs.is_sweep],
    )
    try:
        queue_held(paths, scripts.options, runs.is_sweep, chain.jobs, after_jobs)
        chain.write(Chain.file(runs.folder))
        for index, member in enumerate(chain.members):
            chain.member(index).write(Chain.file(runs.folder / member))
        call("scontrol", "release", next(iter(chain.jobs.values())))
    except BaseException:
        if chain.jobs:
            with suppress(UserError):
                call("scancel", *chain.jobs.values())
        raise
    return chain.jobs
