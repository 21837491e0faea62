"""What is measured of a step for the logs. All ranks take part."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from manyheads.backends.generic import DTYPES
from manyheads.model.feed_forward.experts import LOAD
from manyheads.optim.update_rule import trained_share
from manyheads.parallel.engine import StepResult
from manyheads.parallel.group import Group
from manyheads.training.hardware_checks import UncheckedSteps
from manyheads.training.stragglers import Stragglers
from manyheads.training.trainer import Step, Trainer


class Monitor:
    """The measurer of a run's steps: it times each, and gathers the ranks' metrics for those that are logged."""

    def __init__(self, trainer: Trainer, hosts: Group, checks: UncheckedSteps) -> None:
        self._trainer = trainer
        self._checks = checks
        self.stopwatch = trainer.engine.stopwatch
        manifest = trainer.manifest
        grid = trainer.grid
        source_length = manifest.source_tokens / manifest.examples
        target_length = manifest.target_tokens / manifest.examples
        train = trainer.config.train
        description = trainer.description
        passes = train.loss.cls.copies * (2 + trained_share(train, description.placements))  # in forward passes' work
        self._flops_a_token = passes * sum(description.flops(source_length, target_length)) / target_length
        own_peak_flops = grid.backend.peak_flops(DTYPES[trainer.precision])
        self._peak_flops = float(grid.world.table([own_peak_flops], grid.device).sum())
        self._norms: dict[str, tuple[Tensor, Tensor]] = {}
        self._world = hosts
        self.stragglers = Stragglers(grid, DTYPES[trainer.precision])
        self._restart()

    def _restart(self) -> None:
        """Begin a new interval over which speed is measured."""
        self._steps = 0
        self._tokens = 0
        self._since = time.monotonic()
        self.stopwatch.reset("checkpoint", "validation")

    def update(self, steps: Iterator[Step], by_layer: bool, recent_norms: Sequence[float]) -> tuple[Step, StepResult]:
        """Train on the next step, and time it. With `by_layer`, also record each parameter's norms."""
        self.stopwatch.reset("data", "sampling", "step", "forward", "optimizer")
        with self.stopwatch("data"):
            step = next(steps)
        with self.stopwatch("sampling"):
            step = self._trainer.completed(step)
        watched = dict(self._trainer.model.named_parameters()) if by_layer else {}
        with self.stopwatch("step"), self._trainer.engine.state.norms(watched) as self._norms:
            result = self._checks.update(step, recent_norms)
        self._steps += 1
        self._tokens += step.target_tokens
        return step, result

    def step_metrics(self, step: Step, result: StepResult, loss: float) -> dict[str, float]:
        """Return the latest step's metrics by tag, and the speed since the last call. Every rank must call this."""
        trainer = self._trainer
        means = self._step_means(step)
        loss_scale = trainer.engine.state.loss_scale
        return {
            **means,
            "train/loss": loss,
            "train/grad_norm": result.grad_norm,
            "train/lr": trainer.learning_rate(step.number),
            "train/tokens": step.target_tokens,
            "train/epoch": step.epoch,
            "train/skipped": 0 if result.applied else 1,
            **({"train/loss_scale": loss_scale["cur_scale"]} if loss_scale else {}),
            **self._speed_metrics(),
        }

    def _step_means(self, step: Step) -> dict[str, float]:
        """Return the means that the model logged in this step, over all ranks, with perplexity and experts' loads."""
        tensor_size = self._trainer.grid.tensor.size
        means = self._totals(
            (tag, value / tensor_size) for batch in step.batches for tag, value in batch.sums.means.items()
        )
        if "train/log_perplexity" in means:
            means["train/perplexity"] = torch.tensor(means.pop("train/log_perplexity")).exp().item()
        for tag in [tag for tag in means if tag.startswith(LOAD)]:
            shares = means.pop(tag)
            loads = shares * len(shares)
            layer = tag.removeprefix(LOAD)
            means[f"experts/most_load{layer}"] = float(loads.max())
            means[f"experts/least_load{layer}"] = float(loads.min())
        return means

    def _speed_metrics(self) -> dict[str, float]:
        """Return the metrics of speed, time and memory, and begin a new interval."""
        grid = self._trainer.grid
        seconds = self.stopwatch.seconds
        speed = self._tokens / (time.monotonic() - self._since)
        memory = grid.world.table([grid.backend.peak_memory()], grid.device).view(grid.pipeline.size, -1)
        slowest, lag = self.stragglers.measure(seconds("forward"))
        metrics = {
            "speed/tokens_per_second": speed,
            "speed/teraflops": speed * self._flops_a_token / 1e12,
            **({"speed/utilisation": speed * self._flops_a_token / self._peak_flops} if self._peak_flops else {}),
            "speed/slowest_rank": slowest,
            "speed/slowest_rank_lag": lag,
            "time/data": seconds("data"),
            **({"time/sampling": seconds("sampling")} if self._trainer.loss.learns_from == "samples" else {}),
            "time/compute": seconds("step") - seconds("optimizer"),
            "time/optimizer": seconds("optimizer"),
            "time/checkpoint": seconds("checkpoint") / self._steps,
            "time/validation": seconds("validation") / self._steps,
            **{f"memory/stage_{stage}": peak for stage, peak in enumerate(memory.amax(1).tolist())},
        }
        self._restart()
        return metrics

    def layer_metrics(self, result: StepResult) -> dict[str, float]:
        """Return each layer's gradient norm before clipping, and the norm of its update without weight decay."""
        clip = self._trainer.config.optimizer.clip_norm
        unclip = max(result.grad_norm / clip, 1) if clip else 1

        def squares() -> Iterator[tuple[str, Tensor]]:
            for fragment in self._trainer.engine.fragments():
                if not fragment.is_copy and fragment.name in self._norms:
                    stack, number, *_ = fragment.name.split(".")
                    layer = f"{stack}.{int(number):02d}" if number.isdigit() else stack
                    gradient, update = self._norms[fragment.name]
                    yield f"grad_norm/{layer}", (gradient * unclip) ** 2
                    yield f"update_norm/{layer}", update**2

        return {tag: total**0.5 for tag, total in self._totals(squares()).items()}

    def _totals(self, parts: Iterable[tuple[str, Tensor]]) -> dict[str, Any]:
        """Sum the values by tag, over all ranks. Each stage has tags of its own."""
        own_totals: dict[str, Any] = defaultdict(float)
        for tag, value in parts:
            own_totals[tag] += value
        numbers = {tag: value.cpu().numpy() if value.ndim else value.item() for tag, value in own_totals.items()}
        totals = self._world.merged(numbers, lambda a, b: {tag: a.get(tag, 0) + b.get(tag, 0) for tag in a | b})
        return self._world.from_first(lambda: dict(sorted(totals.items())))
