"""Taking up the requests that `manyheads change` leaves for a run, at a step that all ranks agree on."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from manyheads.checkpoint.change_requests import Answer, ChangeRequest, answer_file, waiting_requests, with_changes
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.schema import Config
from manyheads.data.manifest import Manifest
from manyheads.errors import Failure, UserError
from manyheads.parallel.group import Group
from manyheads.training.supervision import launch_plan

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 1.0


def record_config(config: Config) -> None:
    """Record the config as its run's own. A layout that was only chosen for the nodes left by a fault is not kept."""
    run = RunFolder(config.run_dir)
    plan = launch_plan()
    if plan and plan.overrides:
        submitted = run.read_config()
        train = config.train.model_copy(update={"micro_batch_tokens": submitted.train.micro_batch_tokens})
        config = config.model_copy(update={"parallel": submitted.parallel, "train": train})
    run.write_config(config)


class Steering:
    """The requests to one run. Only the main rank looks at the files."""

    def __init__(self, run_dir: Path, world: Group, can_validate: bool) -> None:
        self._run_dir = run_dir
        self._world = world
        self._can_validate = can_validate
        self._looked_at = 0.0
        self._answers: dict[Path, Answer] = {}

    def has_requests(self) -> bool:
        """Return whether this rank has seen a request. It looks only now and then, to spare the file system."""
        if self._world.rank or time.monotonic() - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return False
        self._looked_at = time.monotonic()
        return bool(waiting_requests(self._run_dir))

    def take(self, plan: Config, step: int) -> tuple[Config, ChangeRequest]:
        """Return the run's config from this step on, and what is wanted now. Every rank must call this."""
        changed, wanted = self._world.from_first(lambda: self._decide(plan, step))
        return changed or plan, wanted

    def _decide(self, plan: Config, step: int) -> tuple[Config | None, ChangeRequest]:
        """Accept or refuse each request, and record the new config. That is None if nothing has changed."""
        changed = plan
        wanted = ChangeRequest()
        for path in waiting_requests(self._run_dir):
            try:
                request = ChangeRequest.read(path)
                changed = self._checked(changed, request, step)
            except (Failure, OSError) as error:  # a request must not end the run
                log.warning("A change was refused: %s", error)
                self._answers[path] = Answer(message=str(error), is_refusal=True)
                continue
            wanted.checkpoint |= request.checkpoint or bool(request.values)  # so that no resume goes back behind it
            wanted.validation |= request.validation
            self._answers[path] = Answer(message=self._summary(request, step))
        if changed == plan:
            return None, wanted
        record_config(changed)
        return changed, wanted

    def _checked(self, plan: Config, request: ChangeRequest, step: int) -> Config:
        """Return the config with a request's changes. Refuse what this run cannot do without a restart."""
        if request.validation and not self._can_validate:
            raise UserError("this run has no validation: it needs data.valid and train.validate_every")
        changed = with_changes(plan, request.values, step)
        for phase in changed.after(step):
            longest = Manifest.of(phase.data_dir).longest
            if min(phase.train.batch_tokens, phase.train.micro_batch_tokens) < longest:
                raise UserError(f"a batch must hold the longest training sentence, of {longest} tokens")
        return changed

    def _summary(self, request: ChangeRequest, step: int) -> str:
        """Return what is done about a request, for whoever made it."""
        keys = [f"{section}.{key}" for section, values in request.values.items() for key in values]
        said = [f"Changed {', '.join(keys)} from step {step + 1} on"] if keys else []
        said += [f"Validated step {step}"] if request.validation else []
        said += [f"Saved {RunFolder(self._run_dir).checkpoint(step)}"] if request.checkpoint else []
        return ". ".join(said)

    def answer(self) -> None:
        """Answer the requests that were taken, now that all they asked for is done."""
        for path, answer in self._answers.items():
            with suppress(OSError):
                answer.write(answer_file(path))
            path.unlink(missing_ok=True)
        self._answers.clear()
