"""Callbacks for runs on SLURM, whose ranks import them by name."""

import os
import time

import torch

from manyheads import Callback


class Pace(Callback):
    """It makes a step last a while, as a real one does, and notes when each began and ended."""

    def before_step(self, step):
        self._began = time.time()
        time.sleep(0.25)

    def after_update(self, step):
        if self.is_main:
            with (self.trainer.config.run_dir / "steps").open("a") as file:
                print(step, self._began, time.time(), file=file)


class LyingNode(Pace):
    """On node2, it flips a bit of the weights in step 20."""

    def on_start(self, step):
        def flip(*_):
            if self._step == 20 and not self._has_flipped:
                next(self.trainer.engine.fragments()).weights.view(torch.int32)[0] ^= 1
                self._has_flipped = True

        self._has_flipped = os.environ["SLURMD_NODENAME"] != "node2"
        self.trainer.model.register_forward_pre_hook(flip)

    def before_step(self, step):
        super().before_step(step)
        self._step = step
