"""What a loss that learns from preferences or from samples needs of a config's other keys."""

from manyheads.config.choice import TaskChoice
from manyheads.config.corpora import OneFile, Sampled
from manyheads.config.data import DataConfig
from manyheads.config.train import TrainConfig

PREFERRED = "preferred"  # the score of a held-out set with rejected texts


def check_suits_loss(data: DataConfig, train: TrainConfig, task: TaskChoice) -> None:
    """Raise a ValueError if the task, the corpora or the start cannot give the loss what it learns from."""
    loss = f"train.loss={train.loss}"
    learns_from = train.loss.learns_from
    if learns_from == "targets":
        return
    if not task.cls.target_is_text or task.cls.training_columns:
        raise ValueError(f"{loss} is for a task that writes a text for a text, and not for task={task}")
    if learns_from != "preferences" and not train.init_from:
        raise ValueError(f"{loss} improves a trained model, so it needs train.init_from")
    if learns_from == "samples":
        return
    if data.subword_dropout or data.both_directions or any(dict(data.augment).values()):
        raise ValueError(f"{loss} compares texts as they are: it takes no subword dropout, augment or both_directions")
    for number, corpus in enumerate(data.train):
        if not isinstance(corpus, OneFile | Sampled) or corpus.direction != "forward":
            raise ValueError(
                f"{loss} needs data.train.{number} to be a table with `chosen` and `rejected` columns, or to have "
                "`sampled_by`, and to run forward"
            )
        if isinstance(corpus, OneFile) and len(corpus.columns or ()) > 2:
            raise ValueError(
                f"data.train.{number}: name the source and the chosen text in `columns`, and `rejected` apart"
            )
