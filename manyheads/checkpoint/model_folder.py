"""A model folder: weights, the model's config and its tokenizer. Every checkpoint is one too."""

import logging
import shutil
from pathlib import Path
from typing import Any

from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import WEIGHTS, TensorReader
from manyheads.config.choice import TaskChoice, TokenizerChoice
from manyheads.config.reading import validate
from manyheads.config.schema import DecodeConfig, ModelConfig
from manyheads.data.tokenizers.base import TOKENIZER_FILE
from manyheads.errors import UserError
from manyheads.files import Record, check_file, sync

log = logging.getLogger(__name__)

MODEL_FILE = "model.json"


class ModelCard(Record):
    task: TaskChoice = TaskChoice()
    tokenizer: TokenizerChoice = TokenizerChoice()
    labels: list[str] = []  # of the outputs, unless they are the tokenizer's pieces
    max_length: int | None = None  # of its training examples
    model: ModelConfig
    decode: DecodeConfig
    vocab_size: int
    tokenizer_sha256: str
    source_lang: str | None
    target_lang: str | None
    prefix: str | None = None  # goes before every source
    tags: list[str] = []  # set if every training source had one of them
    steps: list[int]  # of the checkpoints that these weights are the mean of
    trained_to: int  # the last step that the run had saved when they were written

    def decoding(self, settings: dict[str, Any]) -> tuple[DecodeConfig, str | None]:
        """The model's way to decode and its prefix, as `settings` change them."""
        changes = dict(settings)
        if "prefix" not in changes and self.tags:
            log.warning(
                "This model was trained with a tag before each source: give one as the prefix (%s)",
                ", ".join(self.tags),
            )
        prefix = changes.pop("prefix", self.prefix)
        return validate(DecodeConfig, self.decode.model_dump() | changes, "decoding"), prefix

    def write_with_tokenizer(self, folder: Path, tokenizer: Path) -> None:
        shutil.copyfile(tokenizer, folder / TOKENIZER_FILE)
        check_file(tokenizer, self.tokenizer_sha256)
        sync(folder / TOKENIZER_FILE)
        self.write(folder / MODEL_FILE)


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.card = ModelCard.read(path / MODEL_FILE)
        self.tokenizer_file = path / TOKENIZER_FILE
        check_file(self.tokenizer_file, self.card.tokenizer_sha256)
        self.weights = TensorReader(path, WEIGHTS)

    @classmethod
    def find(cls, path: Path) -> "ModelFolder":
        """A model folder, a checkpoint, or a run folder: its average, unless training has gone on since."""
        if (path / MODEL_FILE).exists():
            return cls(path)
        run = RunFolder(path)
        newest = max(run.steps(), default=0)
        if (run / "model" / MODEL_FILE).exists() and newest <= (averaged := cls(run / "model")).card.trained_to:
            return averaged
        if not newest:
            raise UserError(f"{path} is not a model folder, a checkpoint, or a run folder with a checkpoint")
        return cls(run.checkpoint(newest))
