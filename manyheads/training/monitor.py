"""What is measured of a step for the logs. All ranks take part."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from manyheads.backends.generic import DTYPES
from manyheads.model.costs import layer_flops
from manyheads.optim.schedule import learning_rate
from manyheads.parallel.engine import StepResult
from manyheads.training.trainer import Step, Trainer

_CHUNK = 1 << 22


class Monitor:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.stopwatch = trainer.engine.stopwatch
        manifest, grid = trainer.manifest, trainer.grid
        source, target = manifest.source_tokens / manifest.examples, manifest.target_tokens / manifest.examples
        self._flops_a_token = 3 * sum(layer_flops(trainer.config.model, manifest.vocab_size, source, target)) / target
        self._peak_flops = sum(grid.world.gather(grid.backend.peak_flops(DTYPES[trainer.precision])))
        self._gradient_norms: dict[str, Tensor] = {}
        self._restart()

    def _restart(self) -> None:
        self._steps, self._tokens, self._since = 0, 0, time.monotonic()
        self.stopwatch.reset("checkpoint", "validation")

    def update(self, steps: Iterator[Step], by_layer: bool) -> tuple[Step, StepResult]:
        """Take the next step, and measure it."""
        self.stopwatch.reset("data", "step", "forward", "optimizer")
        with self.stopwatch("data"):
            step = next(steps)
        with self.stopwatch("step"), self._watching_gradients(by_layer):
            result = self._trainer.update(step)
        self._steps, self._tokens = self._steps + 1, self._tokens + step.target_tokens
        return step, result

    def step_metrics(self, step: Step, result: StepResult, loss: float) -> dict[str, float]:
        trainer, grid = self._trainer, self._trainer.grid
        tally = sum((batch.tally for batch in step.batches if not batch.is_dummy), torch.zeros(2, device=grid.device))
        likelihood, accuracy = grid.world.sum_(tally) / step.target_tokens
        loss_scale = trainer.engine.state.loss_scale
        return {
            "train/loss": loss,
            "train/perplexity": likelihood.exp().item(),
            "train/accuracy": accuracy.item(),
            "train/grad_norm": float(result.grad_norm) if result.applied else torch.inf,
            "train/lr": learning_rate(trainer.config, step.number),
            "train/tokens": step.target_tokens,
            "train/epoch": step.next_position / sum(trainer.manifest.per_epoch),
            "train/skipped": int(not result.applied),
            **({"train/loss_scale": loss_scale["cur_scale"]} if loss_scale else {}),
            **self._speed_metrics(),
        }

    def _speed_metrics(self) -> dict[str, float]:
        grid, seconds = self._trainer.grid, self.stopwatch.seconds
        speed = self._tokens / (time.monotonic() - self._since)
        everyones = grid.world.gather((seconds("forward"), grid.backend.peak_memory()))
        forward, memory = torch.tensor(everyones).T.unflatten(1, (grid.pipeline.size, -1))
        lag = forward / forward.median(dim=1, keepdim=True).values  # stages differ by design: compare within each
        metrics = {
            "speed/tokens_per_second": speed,
            "speed/teraflops": speed * self._flops_a_token / 1e12,
            **({"speed/utilisation": speed * self._flops_a_token / self._peak_flops} if self._peak_flops else {}),
            "speed/slowest_rank": lag.argmax().item(),
            "speed/slowest_rank_lag": lag.max().item(),
            "time/data": seconds("data"),
            "time/compute": seconds("step") - seconds("optimizer"),
            "time/optimizer": seconds("optimizer"),
            "time/checkpoint": seconds("checkpoint") / self._steps,
            "time/validation": seconds("validation") / self._steps,
            **{f"memory/stage_{stage}": peak for stage, peak in enumerate(memory.amax(1).tolist())},
        }
        self._restart()
        return metrics

    @contextmanager
    def _watching_gradients(self, by_layer: bool) -> Iterator[None]:
        if not by_layer:
            yield
            return
        engine = self._trainer.engine
        with engine.state.gradient_norms(dict(engine.model.named_parameters())) as self._gradient_norms:
            yield

    def layer_metrics(self, step: Step, result: StepResult) -> dict[str, float]:
        """Each layer's gradient norm before clipping, and the norm of Adam's update to it, without weight decay."""
        config, engine = self._trainer.config, self._trainer.engine
        clip = config.optimizer.clip_norm
        unclip = max(float(result.grad_norm) / clip, 1) if clip else 1
        first, second = (1 - beta**engine.state.adam_steps for beta in config.optimizer.betas)
        rate = learning_rate(config, step.number) / first
        squares: dict[str, list[Tensor]] = defaultdict(list)
        for fragment in engine.fragments():
            if not fragment.is_copy:
                stack, number, *_ = fragment.name.split(".")
                layer = f"{stack}.{int(number):02d}" if number.isdigit() else stack
                squares[f"grad_norm/{layer}"].append((self._gradient_norms[fragment.name] * unclip) ** 2)
                for mean, variance in zip(*(moment.split(_CHUNK) for moment in fragment.moments), strict=True):
                    update = mean / (variance / second).sqrt_().add_(config.optimizer.eps)
                    squares[f"update_norm/{layer}"].append((update.norm() * rate) ** 2)
        totals: dict[str, float] = defaultdict(float)
        for share in self._trainer.grid.world.gather({tag: float(sum(parts)) for tag, parts in squares.items()}):
            for tag, square in share.items():
                totals[tag] += square
        return {tag: totals[tag] ** 0.5 for tag in sorted(totals)}
