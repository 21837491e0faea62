"""What is tried before step 1: the fast routes, and the work that needs most memory."""

from collections.abc import Callable

from manyheads.checkpoint.progress import Routes
from manyheads.data.loader.stream import MicroBatch
from manyheads.errors import UserError
from manyheads.training.routes.chooser import RouteChooser
from manyheads.training.trainer import Step, Trainer


def make_ready(trainer: Trainer, recorded: Routes, load_weights: Callable[[], None]) -> None:
    """Choose the routes, see that a step fits, and load the weights. So a run that cannot work fails at once."""
    chooser = RouteChooser(trainer, recorded)
    chooser.choose_kernels()
    try_largest_step(trainer)
    load_weights()
    chooser.choose_passes()


def try_largest_step(trainer: Trainer) -> None:
    """Take a step of the largest size on dummy batches, to see that it fits. Refuse a buffer that it changes.

    Its gradient is zero. Call it before the weights are loaded.
    """
    train = max((config.train for config in trainer.plan.after(0)), key=lambda train: train.batch_tokens)
    grid = trainer.grid
    longest = trainer.longest
    tokens = train.batch_tokens * trainer.loss.samples
    share = tokens // grid.data.size + longest  # ranks share a batch evenly, to within a sentence
    whole, rest = divmod(min(train.micro_batch_tokens, tokens, share), longest)
    lengths = [(longest, longest)] * whole
    if rest:
        lengths.append((rest, rest))
    batch = trainer.batch(MicroBatch(trainer.dummy_examples(lengths), is_dummy=True), 0)
    buffers = {name: (buffer.clone(), buffer._version) for name, buffer in trainer.model.named_buffers()}
    # The first stage holds the activations of one micro-batch for each stage; a second pass meets old gradients.
    passes = min(-(-share // train.micro_batch_tokens), trainer.config.parallel.stages + 1)
    trainer.update(Step(1, [batch] * passes, 1, 0))
    for name, buffer in trainer.model.named_buffers():
        values, version = buffers.get(name, (buffer, None))  # the weights are zeros, so a write may change no value
        if version != buffer._version or not buffer.equal(values):
            raise UserError(
                f"the buffer {name} changes in training. It would differ between layouts and is not saved, so "
                "buffers must be constants: use a parameter, or LayerNorm in place of BatchNorm"
            )
