"""The work that needs most memory, tried before step 1 so that a run that cannot fit fails at once."""

from manyheads.data.stream import MicroBatch
from manyheads.model.batch import stand_ins
from manyheads.training.learner import Learner, Step


def try_largest_step(learner: Learner) -> None:
    """A whole update on fillers, whose gradient is zero. Call it before the weights are loaded."""
    train, grid, longest = learner.config.train, learner.grid, learner.manifest.longest
    share = train.batch_tokens // grid.data.size + longest  # ranks share a batch evenly, to within a sentence
    whole, rest = divmod(min(train.micro_batch_tokens, train.batch_tokens, share), longest)
    lengths = [(length, length) for length in [longest] * whole + [rest] if length]
    batch = learner.batch(MicroBatch(stand_ins(learner.config.model, lengths), is_filler=True), 0)
    learner.engine.warm_up(batch)
    # The first stage holds the activations of one micro-batch for each stage; a second pass meets old gradients.
    passes = min(-(-share // train.micro_batch_tokens), grid.pipeline.size + 1)
    learner.update(Step(1, [batch] * passes, 1, 0))
