"""The choice among a piece of work's routes, made alike on every rank."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from manyheads.checkpoint.progress import Routes
from manyheads.errors import first_line_of
from manyheads.parallel.watchdog import beat
from manyheads.training.routes import passes
from manyheads.training.routes.kernels import KERNEL_TRIALS
from manyheads.training.routes.layers import LayersTrial
from manyheads.training.routes.trial import Trial
from manyheads.training.trainer import Trainer

log = logging.getLogger(__name__)

_NOISE = 1.02  # a route must be this much faster than one that is listed before it


class RouteChooser:
    """The chooser of a run's routes, which tries each and takes the fastest that is right on every rank.

    Call `choose_kernels` before the first step of any kind, and `choose_passes` once the weights are loaded.

    A resumed run keeps the routes that it recorded, unless its setting has changed or one is no longer right. The
    choices go into `trainer.routes`.
    """

    def __init__(self, trainer: Trainer, recorded: Routes) -> None:
        self._trainer = trainer
        self._grid = trainer.grid
        self._setting = self._describe_setting()
        self._recorded = recorded.chosen if recorded.setting == self._setting else {}

    def choose_kernels(self) -> None:
        """Choose the route for each kernel that all ranks offer, and between compiled and eager layers."""
        trainer = self._trainer
        backend = self._grid.backend
        offered = self._grid.world.gather(backend.kernel_routes(trainer.config.model, trainer.attention.dtype))
        for name, routes in offered[0].items():
            if all(name in others for others in offered):  # a job may have GPUs of several kinds
                self._choose(KERNEL_TRIALS[name](trainer, routes))
        trainer.limit_compiling(trainer.model)
        can_compile = self._grid.world.gather(backend.compiles)
        if all(can_compile):
            self._choose(LayersTrial(trainer))
        elif any(can_compile):
            log.warning("The layers run eagerly, because rank %d cannot compile them", can_compile.index(False))
            LayersTrial(trainer).take("eager")

    def choose_passes(self) -> None:
        """Choose between CUDA graphs and eager passes, if the run may use graphs at all."""
        trainer = self._trainer
        if self._grid.backend.recorder and trainer.config.train.graphs:
            if obstacle := passes.obstacle(trainer):
                log.info("Running without CUDA graphs, because %s", obstacle)
            else:
                self._choose(passes.PassesTrial(trainer))
        if trainer.captured_passes:
            trainer.captured_passes.logs_failure = True

    def _choose(self, trial: Trial) -> None:
        """Take and record a route for this trial's work: the one asked for or recorded, or else the fastest.

        A fast route must prove right. If one that `train.routes` asks for does not, the plain one is taken.
        """
        *fast, plain = trial.routes
        asked = self._trainer.config.train.routes.model_dump().get(trial.name)
        wanted = asked or self._recorded.get(trial.name)
        if wanted == plain or (wanted in fast and self._is_right(trial, wanted)):
            chosen = wanted
            reason = "as train.routes asks" if asked else "as the run has recorded"
        else:
            to_try = [] if asked else [route for route in fast if route != wanted]
            right = [route for route in to_try if self._is_right(trial, route)]
            chosen, reason = self._fastest(trial, right, plain)
        log.info("Route for %s: %s (%s)", trial.name, chosen, reason)
        trial.take(chosen)
        self._trainer.routes = Routes(setting=self._setting, chosen=self._trainer.routes.chosen | {trial.name: chosen})

    def _is_right(self, trial: Trial, route: str) -> bool:
        """Return whether the route gives the plain one's results on every rank."""
        log.debug("Trying the route `%s` for %s", route, trial.name)  # some faults of a kernel end the process
        return self._passes_everywhere(trial, route, lambda: trial.fault(route))

    def _passes_everywhere(self, trial: Trial, route: str, find_fault: Callable[[], str | None]) -> bool:
        """Return whether no rank finds a fault or meets an error. If one does, the log says which."""
        try:
            fault = find_fault()
        except torch.OutOfMemoryError:
            raise  # no route would train
        except Exception as error:
            trial.before_going_on(route, error)
            fault = f"it failed with {first_line_of(error)}"
        beat()
        faults = {rank: fault for rank, fault in enumerate(self._grid.world.gather(fault)) if fault}
        if faults:
            first = min(faults)
            log.warning(
                "Turned off the route `%s` for %s. Training goes on without it; please report this line. "
                "On %d of %d ranks, such as rank %d, %s (%s)",
                route,
                trial.name,
                len(faults),
                self._grid.world.size,
                first,
                faults[first],
                self._setting,
            )
        return not faults

    def _fastest(self, trial: Trial, right: list[str], plain: str) -> tuple[str, str]:
        """Return the route that is fastest on its slowest rank, and the timings as text."""
        seconds: dict[str, float] = {}

        def time(route: str) -> None:
            seconds[route] = trial.seconds(route)

        # This is a route's first run at full size, so it may still fail.
        timed = [route for route in right if self._passes_everywhere(trial, route, partial(time, route))]
        if not timed:
            return plain, "the only one that is right"
        if not trial.is_plain_a_last_resort:
            time(plain)
            timed.append(plain)
        slowest = self._grid.world.table([seconds[route] for route in timed], self._grid.device).amax(0)
        agreed = dict(zip(timed, slowest.tolist(), strict=True))
        chosen = next(route for route in timed if agreed[route] <= _NOISE * min(agreed.values()))
        return chosen, ", ".join(f"{route} {1e3 * taken:,.2f} ms" for route, taken in agreed.items())

    def _describe_setting(self) -> str:
        """Return the device, torch's version, the precision, the layout and the size of a pass, as one line.

        A checkpoint records it beside the kernels that were chosen. A resumed run keeps those only if it is the same.
        """
        config = self._trainer.config
        grid = self._grid
        precision = f"{self._trainer.precision} with fp8" if config.train.fp8 else self._trainer.precision
        return (
            f"{grid.world.from_first(lambda: grid.backend.name)}, torch {torch.__version__}, {precision}, "
            f"tensor {grid.tensor.size} x pipeline {grid.pipeline.size} x data {grid.data.size}, "
            f"{config.parallel.summary}, {config.train.micro_batch_tokens} tokens a pass"
        )
