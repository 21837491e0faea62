"""One rank's part of a run: its slice of the model in the engine, and its share of each step's data."""

import logging
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from manyheads.backends.generic import DTYPES
from manyheads.checkpoint.starting_weights import StartingWeights
from manyheads.checkpoint.tensors import OPTIMIZER, WEIGHTS, TensorReader
from manyheads.config.schema import Config, Precision
from manyheads.data.loader.order import Order
from manyheads.data.loader.prefetch import prefetch
from manyheads.data.loader.stream import MicroBatch, training_steps
from manyheads.data.loader.turns import Team, steps_in_turns, team_size
from manyheads.data.manifest import MANIFEST_FILE, Manifest
from manyheads.data.task_data import task_of
from manyheads.data.tokenizers.base import TOKENIZER_FILE
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.batch import Batch
from manyheads.model.description import describe
from manyheads.model.inference import Inference
from manyheads.model.loss import Loss
from manyheads.model.transformer import Transformer
from manyheads.optim.rule import AVERAGE, Rule
from manyheads.optim.schedule import learning_rate
from manyheads.parallel.engine import Engine, StepResult
from manyheads.parallel.grid import Grid
from manyheads.parallel.lora import is_factor
from manyheads.parallel.parameters import ALONE, fill
from manyheads.tasks.base import Task
from manyheads.wording import plural

log = logging.getLogger(__name__)


class Step(NamedTuple):
    number: int
    batches: list[Batch]
    target_tokens: int  # over all ranks
    next_position: int
    epoch: float = 0
    config: Config | None = None  # of its phase


class Stored(NamedTuple):
    kind: str  # of the checkpoint's files
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    values: Tensor  # flat


class Trainer:
    """A callback may use its `config`, its `grid` of ranks, and `model`, which is this rank's part of the model.

    `config` has the settings of the latest step, and `plan` those of the whole run with its phases.
    """

    def __init__(self, config: Config, grid: Grid, precision_so_far: Precision | None = None) -> None:
        parallel, self.manifest, backend = config.parallel, Manifest.of(config.data_dir), grid.backend
        self.grid = grid = grid.divided(parallel.expert, parallel.shard_group)
        self.plan = self.config = config = config.with_labels(len(self.manifest.labels))
        folders = {each.data_dir for each in config.after(0) if (each.data_dir / MANIFEST_FILE).exists()}
        self.longest = max(Manifest.of(folder).longest for folder in folders)
        self.precision = backend.precision(config.train.precision, precision_so_far)
        self.description = describe(config.model, self.manifest.vocab_size)
        self.stages = self.description.stages(grid.pipeline.size, parallel.virtual_stages, parallel.cuts)
        self._attention = AttentionBuilder.best(config.model, backend, DTYPES[self.precision])
        self.loss: Loss = config.train.loss.build(config.train)
        if config.train.compile:
            backend.start_compiling()

        own = self.stages[grid.pipeline.rank :: grid.pipeline.size]
        marks = self.task.word_marks() if config.model.word_positions else None
        self.model = Transformer.for_training(config, self.manifest.vocab_size, grid, own, marks)
        for layer in self.model.blocks():
            layer.compiles &= not self._attention.needs_tiles(self.longest)  # no one graph serves all tiles
        tied, rule = self.description.tied_parameters(self.stages), Rule(config, self.precision)
        self.engine = Engine(self.model, tied, rule, config, self.precision, grid)
        if "output" in self.model.roles:
            self.loss.start(grid, self.precision)
        self.outlier_limits: tuple[float, ...] = ()  # of the next step's loss and gradient norm

    @cached_property
    def task(self) -> Task:
        config, task = self.config, task_of(self.config.data)
        limit = task.input_limit(config.data.max_length, config.model.max_positions)
        task = task.with_vocabulary(config.data_dir / TOKENIZER_FILE, self.manifest.labels, limit)
        return task.between(config.data.source_lang, config.data.target_lang)

    def start_afresh(self) -> None:
        """Initial weights, or those of `train.init_from`, and an optimizer with no history."""
        weights = StartingWeights(self.config, self.manifest)
        if self.config.train.init_from and (new := [name for name in weights.new if not is_factor(name)]):
            log.info("Not in train.init_from, so newly initialised: %s, such as %s", plural(len(new), "tensor"), new[0])
        self.engine.fill_frozen(weights.of)
        for fragment in self.engine.fragments():
            fill(fragment.weights, fragment.start, weights.of(fragment.name))
            for key, values in fragment.state.items():
                values.copy_(fragment.weights) if key == AVERAGE else values.zero_()
        for _, values, _ in self.engine.matrix_states():
            values.zero_()
        self.engine.state.update_working_copies()

    def load(self, model: TensorReader, optimizer: TensorReader) -> None:
        readers = {WEIGHTS: model, OPTIMIZER: optimizer}
        self.engine.fill_frozen(model.of)
        for kind, name, _, start, values in self.stored(with_copies=True):
            fill(values, start, readers[kind].of(name))
        self.engine.state.update_working_copies()

    def stored(self, with_copies: bool = False) -> Iterator[Stored]:
        """This rank's part of what learns. An average is stored as the model, and the weights as its state."""
        for part in (part for part in self.engine.fragments() if with_copies or not part.is_copy):
            state, shape = dict(part.state), part.placement.shape
            model = state.pop(AVERAGE, part.weights)
            yield Stored(WEIGHTS, part.name, shape, part.start, model)
            for key, values in (state | ({"weights": part.weights} if AVERAGE in part.state else {})).items():
                yield Stored(OPTIMIZER, f"{part.name}.{key}", shape, part.start, values)
        for name, values, is_copy in self.engine.matrix_states():
            if with_copies or not is_copy:
                yield Stored(OPTIMIZER, name, tuple(values.shape), 0, values.view(-1))

    def batch(self, micro_batch: MicroBatch, step: int, step_tokens: tuple[int, int] = (1, 1)) -> Batch:
        copies, (source, target), noise = self.loss.copies, step_tokens, (self.config.seed, step)
        counts = (copies * source, copies * target)
        return Batch.of(micro_batch.repeated(copies), self._attention, noise, self.loss, counts, self.config.model)

    def steps(self, done: int, position: int) -> Generator[Step, None, None]:
        """The steps after step `done`, which ended at `position` of the data, built ahead of their use."""
        size = team_size(self.grid.data.size)
        return prefetch(self._steps(done, position, self.grid.neighbours_on_the_host(size) if size > 1 else None))

    def _steps(self, done: int, position: int, team: Team | None) -> Iterator[Step]:
        """The position carries over into a phase with other data, where it is as good a place to begin as any."""
        ranks, ends = self.grid.data, [phase.after for phase in self.plan.phases if phase.after > done]
        for config, end in zip(self.plan.after(done), [*ends, None], strict=True):
            order, train = Order.of(config), config.train
            share = (order, position, train.batch_tokens, train.micro_batch_tokens, ranks.rank, ranks.size)
            stream = steps_in_turns(*share, team) if team else training_steps(*share)
            for data in islice(stream, end and end - done):
                done, position, tokens = done + 1, data.next_position, (data.source_tokens, data.target_tokens)
                batches = [self.batch(micro, done, tokens) for micro in data.micro_batches]
                yield Step(done, batches, data.target_tokens, position, position / sum(order.per_epoch), config)

    def _change_to(self, config: Config) -> None:
        self.config, self.manifest, self.loss.config = config, Manifest.of(config.data_dir), config.train
        self.model.set_dropout(config.model.dropout)

    def update(self, step: Step) -> StepResult:
        def with_terms(loss: Tensor) -> Tensor:
            return loss + sum(batch.sums.loss for batch in step.batches) / self.grid.tensor.size

        def accepts(loss: Tensor, norm: float) -> bool:
            most = self.outlier_limits
            return not most or (norm <= most[1] and self.grid.world.sum_(with_terms(loss)).item() <= most[0])

        if step.config and step.config is not self.config:
            self._change_to(step.config)
        for batch in step.batches:
            batch.sums.gradient_scale = self.engine.gradient_scale
        result = self.engine.step(step.batches, learning_rate(self.config, step.number), accepts)
        return result._replace(loss=with_terms(result.loss))

    @contextmanager
    def inference(self) -> Iterator[Inference]:
        """The model as it would be saved now, on the ranks that hold it. Every rank must enter."""
        parallel = self.config.parallel
        lockstep = self.grid.data if parallel.zero == 3 or parallel.expert > 1 else ALONE
        if not self.model.training:  # within another such block, whose gathered weights must stay
            yield Inference(self.model, self.grid, self._attention, lockstep)
            return
        self.engine.state.exchange_weights_with(AVERAGE)
        with self.engine.state.outside_training():
            yield Inference(self.model.eval(), self.grid, self._attention, lockstep)
        self.engine.state.exchange_weights_with(AVERAGE)
        self.model.train()
