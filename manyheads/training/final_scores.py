"""Test scores in TensorBoard, beside the run's hyperparameters. Apart from the dashboard, to need no DeepSpeed."""

from torch.utils.tensorboard import SummaryWriter

from manyheads.config.schema import Config
from manyheads.config.tasks import TASKS


def write_scores(config: Config, scores: dict[str, dict], step: int) -> None:
    with SummaryWriter(config.run_dir / "tensorboard") as writer:
        for name, entry in scores.items():
            for key in entry.keys() & TASKS[config.task].scores:
                writer.add_scalar(f"test/{name}/{key}", entry[key], step)
