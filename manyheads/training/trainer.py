"""One rank's part of a run: its slice of the model in the engine, and its share of each step's data."""

from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, cast

from manyheads.backends.generic import DTYPES
from manyheads.checkpoint.fine_tuning import taken_over
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.tensors import TensorReader
from manyheads.config.schema import Config, Precision
from manyheads.data.loader.order import Order
from manyheads.data.loader.prefetch import prefetch
from manyheads.data.loader.stream import MicroBatch, training_steps
from manyheads.data.manifest import Manifest
from manyheads.data.tasks.sequences import word_marks
from manyheads.data.tokenizers.sentence_piece import TOKENIZER_FILE
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.batch import Batch
from manyheads.model.costs import pipeline_stages
from manyheads.model.inference import Inference
from manyheads.model.loss import Objective
from manyheads.model.transformer import Transformer, tied_parameters
from manyheads.optim.schedule import learning_rate
from manyheads.parallel.deepspeed.state import MOMENTS
from manyheads.parallel.engine import Engine, StepResult
from manyheads.parallel.grid import Grid
from manyheads.parallel.parameters import ALONE, fill, initial_values


class Step(NamedTuple):
    number: int
    batches: list[Batch]
    target_tokens: int  # over all ranks
    next_position: int


class Trainer:
    def __init__(self, config: Config, grid: Grid, precision_so_far: Precision | None = None) -> None:
        self.grid, self.manifest = grid, Manifest.of(config.data_dir)
        self.config = config = config.with_labels(len(self.manifest.labels))
        self.precision = grid.backend.precision(config.train.precision, precision_so_far)
        self._spans = AttentionBuilder.best(config.model, grid.backend, DTYPES[self.precision])
        vocab_size = self.manifest.vocab_size
        self.stages = pipeline_stages(config.model, vocab_size, grid.pipeline.size, config.parallel.cuts)
        if config.train.compile:
            grid.backend.start_compiling()
        build = partial(
            Transformer, config.model, vocab_size, grid.tensor, self.stages[grid.pipeline.rank], grid.backend
        )
        self.engine = Engine(build, tied_parameters(config.model, self.stages), config, self.precision, grid)
        self._model = cast(Transformer, self.engine.model)
        for layer in self._model.blocks():
            layer.recomputes = config.parallel.activation_checkpointing
            # The seeding of attention dropout and lists of tiles cannot be traced once for all.
            # With those, only the loss and the masks compile.
            layer.compiles = not (config.model.attention_dropout or self._spans.needs_tiles(self.manifest.longest))
        if self._model.word_positions:
            self._model.word_positions.use(word_marks(config.data_dir / TOKENIZER_FILE, self.manifest.labels))

    def start_afresh(self) -> None:
        """Initial weights, or those of `train.init_from`, and an optimizer with no history."""
        if self.config.train.init_from is None:
            return self.load(None, None)
        start = ModelFolder.find(self.config.train.init_from)
        self.load(start.weights, None, taken_over(start, self.manifest.labels))

    def load(
        self, weights: TensorReader | None, optimizer: TensorReader | None, only: Collection[str] | None = None
    ) -> None:
        """Parameters that are not among `only` get their initial values."""
        for fragment in self.engine.fragments():
            name, start = fragment.name, fragment.start
            initial = partial(initial_values, self.config.seed, name, fragment.placement)
            is_stored = only is None or name in only
            fill(fragment.weights, start, partial(weights.read, name) if weights and is_stored else initial)
            for moment, values in zip(MOMENTS, fragment.moments, strict=True):
                if optimizer:
                    fill(values, start, partial(optimizer.read, f"{name}.{moment}"))
        self.engine.state.update_working_copies()

    def batch(self, micro_batch: MicroBatch, step: int) -> Batch:
        objective = Objective(self.config.train.label_smoothing, self.config.train.z_loss)
        return Batch.of(micro_batch, self._spans, (self.config.seed, step), objective)

    def steps(self, done: int, position: int) -> Generator[Step, None, None]:
        """The steps after step `done`, which ended at `position` of the data, built ahead of their use."""
        config, data = self.config, self.grid.data
        sizes = (config.train.batch_tokens, config.train.micro_batch_tokens)
        stream = training_steps(Order.of(config), position, *sizes, data.rank, data.size)
        return prefetch(
            Step(
                number,
                [self.batch(micro, number) for micro in step.micro_batches],
                step.target_tokens,
                step.next_position,
            )
            for number, step in enumerate(stream, done + 1)
        )

    def update(self, step: Step) -> StepResult:
        return self.engine.step(step.batches, step.target_tokens, learning_rate(self.config, step.number))

    @contextmanager
    def inference(self) -> Iterator[Inference]:
        """The model as it is now, on the ranks that hold it. Every rank must enter."""
        lockstep = self.grid.data if self.config.parallel.zero == 3 else ALONE
        with self.engine.state.outside_training():
            yield Inference(self._model, self.grid, self._spans, lockstep)
