"""The check that a file which a command is about to write is none that must stay."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from manyheads.checkpoint.run_folder import RUNS_FILES, WITHOUT_WATCHERS, RunFolder, is_stored_file
from manyheads.config.schema import Config
from manyheads.data.corpora.inputs import find_inputs
from manyheads.errors import UserError
from manyheads.files import is_same_file

_INDEXES = ("weights.json", "manifest.json")  # of a model folder or a checkpoint, and of a data folder


def refuse_to_replace(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is one of the inputs under any name, or a part of a stored model, run or data folder."""
    if not output.is_file():
        return
    for path in inputs:
        if is_same_file(output, path):
            raise UserError(f"{output} would be replaced, but it is also read, as {path}. Write to another place")
    target = output.resolve()
    is_stored = is_stored_file(target) and any((target.parent / name).exists() for name in _INDEXES)
    if is_stored or (target.name in RUNS_FILES and RunFolder(target.parent).is_ours):
        raise UserError(f"{output} is a part of what manyheads has stored in {target.parent}. Write to another place")


def corpus_files(config: Config) -> Iterator[Path]:
    """Yield the local files that a config's corpora name."""
    data = config.data
    later = [entry for phase in config.phases for entry in phase.changes("data").get("train", ())]
    for entry in (*data.train, *later, *data.validation_sets, *data.test.values()):
        for pattern in entry.files:
            if isinstance(pattern, Path):
                with suppress(UserError):  # reading it will name the fault
                    yield from (file.path for file in find_inputs(pattern))


def corpus_files_of_run(model: Path) -> Iterator[Path]:
    """Yield the local corpus files of the run that a model folder or a checkpoint lies in, if it lies in one."""
    for folder in model.absolute().parents[:2]:
        run = RunFolder(folder)
        if run.is_ours:
            with suppress(UserError):  # its modules may be gone
                yield from corpus_files(run.read_config(WITHOUT_WATCHERS))


def standard_input() -> Path:
    """Return a name for whatever standard input comes from."""
    return Path(f"/proc/{os.getpid()}/fd/0")
