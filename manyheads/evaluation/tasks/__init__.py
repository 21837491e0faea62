"""How a model answers each task, and how its answers are scored."""

from collections.abc import Sequence

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.tasks import TASKS
from manyheads.data.tasks import open_task
from manyheads.decoding.ensemble import Ensemble
from manyheads.evaluation.tasks.base import Solver
from manyheads.evaluation.tasks.generation import Generation
from manyheads.evaluation.tasks.labelling import Classifying, Filling, Tagging
from manyheads.evaluation.tasks.parsing import Parsing
from manyheads.evaluation.tasks.translation import Translating
from manyheads.parallel.grid import Grid

SOLVERS: dict[str, type[Solver]] = {
    "translation": Translating,
    "language_modeling": Generation,
    "masked_language_modeling": Filling,
    "classification": Classifying,
    "tagging": Tagging,
    "parsing": Parsing,
}


def load_solver(folders: Sequence[ModelFolder], grid: Grid, precision: str) -> Solver:
    ensemble, card = Ensemble.load(folders, grid, precision), folders[0].card
    limit = min(TASKS[card.task].input_limit(f.card.max_length, f.card.model.max_positions) for f in folders)
    return SOLVERS[card.task](ensemble, open_task(card.task, folders[0].tokenizer_file, card.labels, limit))
