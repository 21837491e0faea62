"""Steps of the real engine on a GPU, real or pretend, watched for what would slow them on a cluster."""

from collections import Counter
from itertools import islice

import torch

from manyheads.checkpoint.progress import Routes
from manyheads.training.trainer import Trainer
from manyheads.training.trial import make_ready


def graph_count():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def started(config, grid, before_any_exchange=lambda graphs: None):
    trainer = Trainer(config, grid)
    torch._dynamo.config.suppress_errors = False
    trainer.update = lambda step: (before_any_exchange(graph_count()), Trainer.update(trainer, step))
    make_ready(trainer, Routes(), trainer.start_afresh)
    del trainer.update
    return trainer


def assert_passes_never_wait(trainer):
    """From a step's first forward pass to its optimizer, and in the building of batches, which goes on meanwhile."""
    zero = trainer.engine._engine.optimizer
    update = zero.step

    def may_wait():
        torch.cuda.set_sync_debug_mode("default")
        update()

    def may_not_wait(*_):
        torch.cuda.set_sync_debug_mode("error")

    may_not_wait()
    next(trainer.steps(0, 0))  # within a step, the prefetching thread may happen to be idle
    torch.cuda.set_sync_debug_mode("default")
    zero.step = may_wait
    stage = trainer.engine._stage
    run = stage.run
    stage.run = lambda *arguments: (may_not_wait(), run(*arguments))[1]
    for step in islice(trainer.steps(0, 0), 3):
        assert len(step.batches) > 1
        trainer.update(step)
    zero.step = update
    stage.run = run


def assert_compiled_once(trainer):
    """After the trial step, no batch compiles anything. There is a graph for each kind of layer, and beyond
    those one for the trial of the compiler, one for the embeddings' masks, two for the softmax and one for R-Drop."""
    counters = torch._dynamo.utils.counters
    model = trainer.model
    shapes = set()
    graphs = graph_count()
    for step in islice(trainer.steps(0, 0), 4):
        trainer.update(step)
        shapes |= {tuple(batch.examples.lengths.sum(axis=0)) for batch in step.batches}
    assert len(shapes) > 3
    assert not counters["graph_break"], "a layer did not compile whole"
    assert graph_count() == graphs, "a batch compiled again"
    kinds = Counter(layer.kinds for layer in model.blocks())
    masks = bool({"source", "target"} & set(model.roles))
    softmax = "output" in model.roles
    assert graphs == 1 + len(kinds) + (1 if masks else 0) + (1 + trainer.loss.copies if softmax else 0), (
        "the layers of a stack share no graph"
    )
