"""One rank's part of a run: its slice of the model in the engine, and its share of each step's data."""

import logging
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from manyheads.backends.generic import DTYPES
from manyheads.checkpoint.progress import Routes
from manyheads.checkpoint.starting_weights import StartingWeights
from manyheads.checkpoint.tensors import OPTIMIZER, WEIGHTS, TensorReader
from manyheads.config.schema import Config
from manyheads.config.train import Precision
from manyheads.data.examples import GROUP_SIZES, Examples
from manyheads.data.loader.order import Order
from manyheads.data.loader.prefetch import prefetch
from manyheads.data.loader.reader_rotation import ReaderGroup, reader_group_size, steps_in_rotation
from manyheads.data.loader.stream import ONE_OF_EACH, MicroBatch, StepCounts, training_steps
from manyheads.data.manifest import MANIFEST_FILE, Manifest
from manyheads.data.task_data import task_of
from manyheads.data.tokenizers.base import TOKENIZER_FILE
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.aux_losses import RunningSums
from manyheads.model.batch import Batch, dummy_examples
from manyheads.model.context_split import divided
from manyheads.model.description import describe
from manyheads.model.inference import Inference
from manyheads.model.losses.base import Loss
from manyheads.model.replayed_steps import DecodingGraphs
from manyheads.model.static_batch import StaticBatch
from manyheads.model.sublayer import hook_count
from manyheads.model.transformer import Transformer
from manyheads.optim.schedule import learning_rate
from manyheads.optim.update_rule import AVERAGE, START, UpdateRule
from manyheads.parallel.engine import Engine, StepResult
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import ALONE, Group
from manyheads.parallel.lora import is_factor
from manyheads.parallel.parameters import fill
from manyheads.tasks.base import Task
from manyheads.training.building import model_for_training
from manyheads.training.captured_passes import CapturedPasses
from manyheads.training.step_sources import Step, StepSource
from manyheads.wording import plural

log = logging.getLogger(__name__)


class Stored(NamedTuple):
    """A range of one tensor that this rank holds, as a checkpoint stores it."""

    kind: str  # of the checkpoint's files
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    values: Tensor  # flat


class Trainer:
    """One rank's part of the model with its engine, which builds each step's batches and trains on them.

    A callback may use its `config`, its `grid` of ranks, and `model`, which is this rank's part of the model.

    `config` has the settings of the latest step, and `plan` those of the whole run with its phases.
    """

    def __init__(
        self, config: Config, grid: Grid, precision_so_far: Precision | None = None, recomputed: Collection[int] = ()
    ) -> None:
        """Build this rank's model and engine. The weights have no values until `start_afresh` or `load`.

        `recomputed` has the numbers of the layers that were chosen to keep within `parallel.activation_gib`.
        """
        parallel = config.parallel
        backend = grid.backend
        grid = grid.divided(parallel.expert, parallel.shard_group, parallel.context)
        self.grid = grid
        self.plan = config
        self.config = config
        self.manifest = Manifest.of(config.data_dir)
        labels = self.manifest.labels
        task: Task = task_of(config.resolved_data)
        self.spec = task.resolve(config.resolved_model(len(labels)), config.data_dir / TOKENIZER_FILE, labels)
        self.recomputed = range(self.spec.depth) if parallel.activation_checkpointing else recomputed
        folders = {phase.data_dir for phase in config.after(0) if (phase.data_dir / MANIFEST_FILE).exists()}
        self.longest = max(map(self._longest_in, folders))
        self.precision = backend.precision(config.train.precision, precision_so_far)
        self.description = describe(self.spec, self.manifest.vocab_size)
        self.stages = self.description.stages(grid.pipeline.size, parallel.virtual_stages, parallel.cuts)
        self.attention = AttentionBuilder.best(config.model, backend, DTYPES[self.precision])
        self.loss: Loss = config.train.loss.build(config.train)
        self.step_source: StepSource = self.loss.step_source(self) or StepSource(self)
        if config.train.compile:
            backend.start_compiling()

        self.own_stages = self.stages[grid.pipeline.rank :: grid.pipeline.size]
        self.model = self.new_model(self.own_stages)
        self.limit_compiling(self.model)
        tied = self.description.tied_parameters(self.stages)
        rule = UpdateRule(config.optimizer, config.model, config.train, self.precision)
        self.engine = Engine(self.model, tied, rule, parallel, self.spec, self.precision, grid)
        if "output" in self.model.roles:
            self.loss.start(grid, self.precision)
        self.outlier_limits: tuple[float, ...] = ()  # of the next step's loss and gradient norm
        self.may_update: Callable[[float], bool] | None = None  # asked first, with the gradient's norm
        self.routes = Routes()  # those that the run has chosen, for its checkpoints to record
        self.captured_passes: CapturedPasses | None = None
        self._own_hooks = hook_count(self.model)
        self._has_met_hooks = False

    def _longest_in(self, folder: Path) -> int:
        """Return the most tokens on one side of a data folder's sequences. Its manifest counts a group as one."""
        manifest = Manifest.of(folder)
        has_groups = GROUP_SIZES in manifest.further_arrays
        return min(manifest.longest, self.config.data.max_length) if has_groups else manifest.longest

    def new_model(self, stages: Sequence[range]) -> Transformer:
        """Build these stages of the model on the meta device, split as this rank's are."""
        return model_for_training(self.config, self.spec, self.manifest.vocab_size, self.grid, stages, self.recomputed)

    def dummy_examples(self, lengths: Sequence[tuple[int, int]]) -> Examples:
        """Return made-up examples with at most these lengths of source and target, for a trial."""
        return self.loss.completed(self.config.task.cls.completed(dummy_examples(self.spec, lengths)))

    def limit_compiling(self, model: Transformer) -> None:
        """Keep the layers eager if attention works on sparse tiles, since no one compiled graph serves all of those."""
        for layer in model.blocks():
            layer.compiles &= not self.attention.needs_tiles(
                2 * self.longest if self.spec.is_prompted else self.longest
            )

    def use_graphs(self, uses: bool) -> None:
        """From now on, build static batches and replay their passes; or go back to plain batches."""
        self.engine.reducer.set_static(uses)
        if not uses:
            self.captured_passes = None
        elif not self.captured_passes:
            reducer = self.engine.reducer
            dtype = self.attention.dtype
            self.captured_passes = CapturedPasses(self.model, reducer, self.grid, self._unpacked, dtype)

    def _unpacked(self, batch: StaticBatch, values: Tensor, sums: RunningSums) -> Batch:
        return batch.unpacked(values, self.attention, self.loss, sums)

    @property
    def has_foreign_hooks(self) -> bool:
        """Whether a callback has hooks on this rank's model. A replay would not call them."""
        return bool(self.config.train.callbacks) and hook_count(self.model) > self._own_hooks

    @cached_property
    def task(self) -> Task:
        """The run's task, with its vocabulary, its labels and its languages."""
        config = self.config
        task = task_of(self.config.resolved_data)
        limit = task.input_limit(config.data.max_length, self.spec.positions_a_side)
        task = task.with_vocabulary(config.data_dir / TOKENIZER_FILE, self.manifest.labels, limit)
        return task.between(config.data.source_lang, config.data.target_lang)

    def start_afresh(self) -> None:
        """Set the weights to their initial values, or those of `train.init_from`, and clear the optimizer's state."""
        weights = StartingWeights(self.config, self.manifest)
        new = [name for name in weights.new if not is_factor(name)]
        if self.config.train.init_from and new:
            log.info("Not in train.init_from, so newly initialised: %s, such as %s", plural(len(new), "tensor"), new[0])
        self.engine.fill_frozen(weights.of)
        for fragment in self.engine.fragments():
            fill(fragment.weights, fragment.start, weights.of(fragment.name))
            for key, values in fragment.state.items():
                if key in (AVERAGE, START):
                    values.copy_(fragment.weights)
                else:
                    values.zero_()
        for _, values, _ in self.engine.matrix_states():
            values.zero_()
        self.engine.state.optimizer.updates = 0  # the trial step has counted as one
        self.engine.state.update_working_copies()

    def load(self, model: TensorReader, optimizer: TensorReader) -> None:
        """Read this rank's part of the weights and of the optimizer's state from a checkpoint."""
        readers = {WEIGHTS: model, OPTIMIZER: optimizer}
        self.engine.fill_frozen(model.of)
        for kind, name, _, start, values in self.stored(with_copies=True):
            fill(values, start, readers[kind].of(name))
        self.engine.state.update_working_copies()

    def stored(self, with_copies: bool = False) -> Iterator[Stored]:
        """Yield this rank's part of the weights that learn and of the optimizer's state, as a checkpoint has them.

        An average is stored as the model, and the weights as its state. `with_copies` includes the parts that another
        rank is the one to save.
        """
        for part in self.engine.fragments():
            if part.is_copy and not with_copies:
                continue
            state = dict(part.state)
            shape = part.placement.shape
            model = state.pop(AVERAGE, part.weights)
            yield Stored(WEIGHTS, part.name, shape, part.start, model)
            if AVERAGE in part.state:
                state["weights"] = part.weights
            for key, values in state.items():
                yield Stored(OPTIMIZER, f"{part.name}.{key}", shape, part.start, values)
        for name, values, is_copy in self.engine.matrix_states():
            if with_copies or not is_copy:
                yield Stored(OPTIMIZER, name, tuple(values.shape), 0, values.view(-1))

    def batch(self, micro_batch: MicroBatch, step: int, counts: StepCounts = ONE_OF_EACH) -> Batch | StaticBatch:
        """Put a micro-batch of this step on the device. `counts` are those of the whole step."""
        plain = partial(self.plain_batch, micro_batch, step, counts)
        if not self.captured_passes:
            return plain()
        micro = micro_batch.as_sequences(self.loss.copies)
        noise = (self.config.seed, step)
        counts = counts.times(self.loss.copies)
        return StaticBatch.of(micro, noise, counts, self.spec, self.longest, self.grid.device, plain)

    def plain_batch(self, micro_batch: MicroBatch, step: int, counts: StepCounts = ONE_OF_EACH) -> Batch:
        """Put a micro-batch on the device without the padding that a CUDA graph needs."""
        micro = micro_batch.as_sequences(self.loss.copies)
        noise = (self.config.seed, step)
        batch = Batch.of(micro, self.attention, noise, self.loss, counts.times(self.loss.copies), self.spec)
        return divided(batch, self.grid.context)

    def steps(self, done: int, position: int) -> Generator[Step, None, None]:
        """Yield the steps after step `done`, which ended at `position` of the data. A thread builds them ahead."""
        size = reader_group_size(self.grid.data.size)
        reader_group = self.grid.neighbours_on_the_host(size) if size > 1 else None
        return prefetch(self._steps(done, position, reader_group), start_thread=self.grid.backend.start_thread)

    def _steps(self, done: int, position: int, reader_group: ReaderGroup | None) -> Iterator[Step]:
        """Yield the steps after step `done`, each with the data and the config of its phase.

        The position carries over into a phase with other data, where it is as good a place to begin as any.
        """
        ranks = self.grid.data
        ends = [phase.after for phase in self.plan.phases if phase.after > done]
        for config, end in zip(self.plan.after(done), [*ends, None], strict=True):
            order = Order(config.data_dir, config.seed, config.resolved_data)
            train = config.train
            share = (order, position, train.batch_tokens, self.step_source.stored_tokens(train), ranks.rank, ranks.size)
            growth = self.description.growth_of_work(self.longest)
            stream = steps_in_rotation(*share, reader_group, growth) if reader_group else training_steps(*share, growth)
            steps_left = None if end is None else end - done
            for data in islice(stream, steps_left):
                done += 1
                position = data.next_position
                step = Step(done, [], data.target_tokens, position, order.epochs_at(position), config)
                yield self.step_source.ahead(step, data)

    def follow(self, plan: Config, step: int) -> None:
        """Take up a changed config for the rest of the run, which has done this step."""
        self.plan = plan
        self.longest = max(self.longest, *(self._longest_in(phase.data_dir) for phase in plan.after(step)))
        self._change_to(plan.at(step))

    def _change_to(self, config: Config) -> None:
        """Take up the settings of a new phase."""
        if self.captured_passes and (config.model, config.train) != (self.config.model, self.config.train):
            self.captured_passes.forget()  # they hold the dropout's rate and the label smoothing
        self.config = config
        self.manifest = Manifest.of(config.data_dir)
        self.loss.config = config.train
        self.model.set_dropout(config.model.dropout)

    def learning_rate(self, step: int) -> float:
        """Return the rate of a step in the current phase."""
        return learning_rate(self.config.optimizer, self.spec.d_model, self.config.train.steps, step)

    def completed(self, step: Step) -> Step:
        """Take up a step's settings, and return it with its batches. Every rank must call this."""
        if step.config and step.config is not self.config:
            self._change_to(step.config)
        return self.step_source.completed(step)

    def update(self, step: Step) -> StepResult:
        """Run a step's passes, and update the weights unless the step is an outlier or its gradient is not finite.

        The result's loss is this rank's share, with the aux losses. Every rank must call this.
        """

        def with_aux_losses(loss: Tensor) -> Tensor:
            return loss + sum(batch.sums.loss for batch in step.batches) / self.grid.tensor.size

        def accepts(loss: Tensor, norm: float) -> bool:
            if self.may_update and not self.may_update(norm):
                return False
            if not self.outlier_limits:
                return True
            loss_limit, norm_limit = self.outlier_limits
            return norm <= norm_limit and self.grid.world.sum_(with_aux_losses(loss)).item() <= loss_limit

        step = self.completed(step)
        replays = self.captured_passes is not None and not self._any_rank_has_foreign_hooks()
        if not replays:
            step.batches[:] = [batch.plain() if isinstance(batch, StaticBatch) else batch for batch in step.batches]
        for batch in step.batches:
            batch.sums.gradient_scale = self.engine.gradient_scale
        run_pass = self.captured_passes if replays else None
        if run_pass:
            run_pass.capture_new_sizes()
        result = self.engine.step(step.batches, self.learning_rate(step.number), accepts, run_pass)
        if self.config.train.callbacks:  # they may read the weights
            self.engine.state.finish_gathers()
        return result._replace(loss=with_aux_losses(result.loss))

    def _any_rank_has_foreign_hooks(self) -> bool:
        """Return whether a callback has hooks on any rank's model.

        A callback may put a hook on one rank alone, at any step. Every rank must call this.
        """
        if not self.config.train.callbacks:
            return False
        has_hooks = bool(self.grid.world.table([float(self.has_foreign_hooks)], self.grid.device).any())
        if has_hooks and not self._has_met_hooks:
            self._has_met_hooks = True
            log.info("Running without CUDA graphs while a callback has hooks on the model")
        return has_hooks

    @contextmanager
    def inference(self, weights: str | None = AVERAGE) -> Iterator[Inference]:
        """Give the model for inference within the block, by default with the weights that would be saved now.

        `weights` names a state of the optimizer that takes their place, if the run has it. The model stays on the ranks
        that hold it, so every rank must enter.
        """
        has_graphs = self._decoding_graphs is not None and not self._any_rank_has_foreign_hooks()
        graphs = self._decoding_graphs if has_graphs else None
        if not self.model.training:  # within another such block, whose gathered weights must stay
            yield Inference(self.model, self.grid.with_whole_examples, self.attention, self._lockstep, graphs)
            return
        self.engine.state.exchange_weights_with(weights)
        with self.engine.state.outside_training():
            yield Inference(self.model.eval(), self.grid.with_whole_examples, self.attention, self._lockstep, graphs)
        self.engine.state.exchange_weights_with(weights)
        self.model.train()

    @property
    def _lockstep(self) -> Group:
        """The data ranks that must run each inference pass together, because they share weights or experts."""
        parallel = self.config.parallel
        return self.grid.gradients if parallel.zero == 3 or parallel.expert > 1 else ALONE

    @cached_property
    def _decoding_graphs(self) -> DecodingGraphs | None:
        """The CUDA graphs for decoding in validation, or None if this run cannot use them."""
        return DecodingGraphs.of(self.spec, self.grid, self._lockstep) if self.config.train.graphs else None
