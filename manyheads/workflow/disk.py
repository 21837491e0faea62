"""`manyheads clean`: what a run's folder holds, and the removal of what can be made again."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from manyheads.checkpoint.retention import is_finished
from manyheads.checkpoint.run_folder import WITHOUT_WATCHERS, RunFolder, foreign_files
from manyheads.checkpoint.tensors import OPTIMIZER
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.manifest import MANIFEST_FILE
from manyheads.data.prepare.data_folder import check_prepared
from manyheads.errors import Failure, UserError
from manyheads.lease import is_held
from manyheads.wording import as_size

_LEFTOVERS = (".*.partial", ".*.trash", "checkpoints/.*.partial", "checkpoints/.*.trash", ".check-*")


class _Part(NamedTuple):
    """Some files of a run, and why they must stay. With no reason, they can be made again or are of no use."""

    name: str
    paths: list[Path]
    reason: str


def clean_run(run_dir: Path, free: bool) -> str:
    """Return a table of the run's disk. With `free`, first remove what can be made again."""
    run = RunFolder(run_dir)
    config = run.read_config(WITHOUT_WATCHERS)
    if free and any(map(is_held, run_dir.glob(".*lease"))):
        raise UserError(f"{run_dir} is in use by another command. Free its space once that has ended")
    with run.lease() if free else nullcontext():
        counted: set[Path] = set()
        rows = []
        freed = 0
        for name, paths, reason in _parts(run, config):
            files = set(_files_in(paths)) - counted
            counted |= files
            size = _size_of(files)
            if size:
                rows.append((name, as_size(size), reason or ("freed" if free else "can be freed")))
            if not reason:
                freed += size
                for path in paths if free else ():
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
    if not freed:
        ending = "Nothing can be freed"
    else:
        ending = f"Freed {as_size(freed)}" if free else f"To free {as_size(freed)}, add --free"
    return "\n".join([str(run_dir), tabulate(rows, tablefmt="plain", colalign=("left", "right")), ending])


def _parts(run: RunFolder, config: Config) -> Iterator[_Part]:
    """Yield the parts of a run's folder. A file counts for the first part that has it."""
    folder = run.path
    yield _Part("Left by interrupted writes", [path for pattern in _LEFTOVERS for path in folder.glob(pattern)], "")
    damaged = [*folder.glob("*.damaged"), *folder.glob("*/*.damaged")]
    yield _Part("Set aside as damaged", damaged, "stays, since it may be an edit of yours")
    yield _Part(
        "Optimizer's state", list(folder.glob(f"checkpoints/*/{OPTIMIZER}*")), "stays, to resume or branch from"
    )
    yield _Part("Checkpoints' weights", [folder / "checkpoints"], "stays, to resume from or average")
    yield _Part("Model", [folder / "model"], "stays")
    for phase in {phase.data_dir: phase for phase in config.after(0)}.values():
        data = phase.data_dir
        if data.is_relative_to(config.run_dir) and (data / MANIFEST_FILE).exists():
            yield _Part(f"Prepared data ({data.name})", [data], _why_data_stays(config, phase))
    yield _Part("Logs", [folder / name for name in ("logs", "tensorboard", "metrics.jsonl", "slurm")], "stays")
    yield _Part("Other files", [folder], "stays")


def _why_data_stays(config: Config, phase: Config) -> str:
    """Return why a phase's prepared data must stay, or nothing if the run is done with it and it can be made again."""
    if not (is_finished(config) and (config.run_dir / "model").exists()):
        return "stays until the run is trained and averaged"
    if any(path.name != "report.txt" and not path.name.startswith(".") for path in foreign_files(phase.data_dir)):
        return "stays, since it has files of yours"
    if sharer := _run_that_shares(config.run_dir, phase.data_dir):
        return f"stays, since {sharer.name} uses it too"
    if not phase.data.train or any(corpus.missing_files() for corpus in training_corpora(phase.resolved_data)):
        return "stays, since its text is not at hand"
    if config.train.init_from and not config.train.init_from.exists():
        return "stays, since the model with its vocabulary is gone"
    with suppress(UserError):
        check_prepared(phase.resolved_data, phase.data_dir)
        return ""
    return "stays, since its text or its settings have changed"


def _run_that_shares(run_dir: Path, data_dir: Path) -> Path | None:
    """Return a run beside this one whose `data.dir` is this data folder, if there is one."""
    for other in sorted(path.parent for path in run_dir.parent.glob("*/config.yaml") if path.parent != run_dir):
        with suppress(Failure, OSError):
            if any(phase.data_dir == data_dir for phase in RunFolder(other).read_config(WITHOUT_WATCHERS).after(0)):
                return other
    return None


def _files_in(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the files among these paths, and all those in the folders among them."""
    for path in paths:
        yield from (file for file in (path, *path.rglob("*")) if file.is_file() and not file.is_symlink())


def _size_of(files: Iterable[Path]) -> int:
    """Return the bytes of these files, less any that a run which is training has just removed."""
    total = 0
    for file in files:
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total
