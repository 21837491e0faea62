"""Running a model without gradients, on any layout: on given examples, or decoding with a cache.

A pipeline's stages hand their work on here, with no engine. Every rank of a model gets the same results.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from manyheads.config.model import LayerSpec
from manyheads.data.examples import Sentences
from manyheads.data.loader.stream import MicroBatch
from manyheads.model.attention.cache import Cache, SourceCache, StepCache
from manyheads.model.attention.padding import Rows
from manyheads.model.attention.sdpa import AttentionBackend, AttentionBuilder, ByWindow
from manyheads.model.attention.sparse import Pattern
from manyheads.model.attention.static_cache import StaticCache
from manyheads.model.batch import Batch, Tokens
from manyheads.model.losses.base import all_logits
from manyheads.model.losses.fused import label_log_probabilities
from manyheads.model.losses.log_probabilities import learning_log_probabilities
from manyheads.model.replayed_steps import STEPS_A_GRAPH, DecodingGraphs, ReplayedSteps
from manyheads.model.transformer import Transformer
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import ALONE, Group
from manyheads.parallel.tensor import VocabParallelEmbedding, log_probabilities
from manyheads.parallel.watchdog import beat

_EAGER_STEPS = 3  # the first ones may have one hypothesis for each sentence, and the rest a beam of them


@dataclass(frozen=True)
class Inference:
    """This rank's part of a model, with what it needs to run without gradients."""

    model: Transformer
    grid: Grid
    attention: AttentionBuilder
    lockstep: Group = ALONE  # data ranks that share weights or experts, and so must make the same calls
    graphs: DecodingGraphs | None = None

    def batch(self, micro: MicroBatch) -> Batch:
        """Put a micro-batch on the device, with dropout off."""
        return Batch.of(micro, self.attention, model=self.model.config)

    def loss(self, batch: Batch) -> Tensor:
        """Return the batch's summed negative log-likelihood on the last stage, and zero on the others."""
        output = self._forward(batch, None)
        return torch.zeros((), device=self.grid.device) if output is None else output

    def label_log_probabilities(self, batch: Batch) -> Tensor:
        """Return the log-probability of each of the batch's labels: [labels]."""
        output = self._forward(batch, lambda vocabulary, x: label_log_probabilities(vocabulary, x, batch.labels))
        return self.from_last_stage(output, len(batch.labels))

    def tempered_log_probabilities(self, batch: Batch, temperature: float) -> Tensor:
        """Return the log-probability of each label at this temperature, rounded as a loss has it: [labels]."""

        def read_out(vocabulary: VocabParallelEmbedding, x: Tensor) -> Tensor:
            return learning_log_probabilities(vocabulary, x, batch.labels, temperature)[0]

        return self.from_last_stage(self._forward(batch, read_out), len(batch.labels))

    def log_probabilities(self, batch: Batch) -> Tensor:
        """Return the log-probability of every possible output in the place of each label: [labels, outputs]."""
        return self.from_last_stage(self._forward(batch, log_probabilities), len(batch.labels), self.model.outputs)

    def logits(self, batch: Batch) -> Tensor:
        """Return the logit of every possible output in the place of each label: [labels, outputs]."""
        return self.from_last_stage(self._forward(batch, all_logits), len(batch.labels), self.model.outputs)

    @torch.no_grad()
    def _forward(self, batch: Batch, read_out: Callable | None) -> Tensor | None:
        """Run this rank's stages. Return the model's output if it has the last one, and otherwise None."""
        beat()
        for virtual_stage, stage in enumerate(self.model.stages):
            (tokens, _), _ = self.model.carried_shapes(batch, virtual_stage)
            output = self.model(batch, self.receive(tokens) if tokens else None, read_out, virtual_stage)
            if "output" in stage.roles:
                return output
            self.grid.pipeline.send_on(output)
        return None

    def receive(self, tokens: int) -> Tensor:
        """Wait for the activations that the stage before sends, and return them: [tokens, d_model]."""
        buffer = torch.empty(tokens, self.model.config.d_model, dtype=self.attention.dtype, device=self.grid.device)
        return self.grid.pipeline.receive_(buffer)

    def from_last_stage(self, output: Tensor | None, *shape: int) -> Tensor:
        """Return the last stage's `output` on every stage. The other stages pass None, and all give its shape."""
        pipeline = self.grid.pipeline
        if output is None:
            output = torch.empty(shape, device=self.grid.device)
        return pipeline.broadcast_(output.contiguous(), pipeline.size - 1) if pipeline.size > 1 else output


class Decoding:
    """A batch of sentences being written, one token a step. Call `finish` at the end.

    `given` is their sources; or, for a model with no encoder, the tokens that each goes on from: some
    for all, or none for any.
    """

    @torch.no_grad()
    def __init__(self, inference: Inference, given: Sentences) -> None:
        self._inference = inference
        self._model = inference.model
        count = len(given.lengths)
        self._sentences = count
        self._cache = self._new_cache()
        self._steps = 0
        self._replayed: ReplayedSteps | None = None  # while it has the cache's entries
        self._memory: Tensor | None = None  # until the first step has made keys and values of it
        device = inference.grid.device
        has_encoder = bool(self._model.config.encoder_layers)
        self._counts = torch.zeros(count, dtype=torch.long, device=device)  # see `Tokens.counts`
        backend = inference.grid.backend
        self._sources: dict[int, SourceCache] = {}
        if not len(given.tokens):
            return
        tokens = Tokens.of(given, backend)
        attention = inference.attention
        sdpa = attention.by_window(attention.plan(given.lengths[:, None]), side=0, causal=not has_encoder)
        rows = Rows.of(given.lengths, np.arange(count), np.zeros(count, np.int64), device)
        self._sources = {int(number): SourceCache(rows, attention.backend) for number in self._model.decoder}
        if has_encoder:
            self._encode(tokens, sdpa)
        else:
            self._cache.fill(rows)
            self._decode(tokens, lambda layer: self._cache.filling(layer.number, rows, sdpa[layer.window]))

    def _encode(self, source: Tokens, sdpa: ByWindow) -> None:
        """Run this rank's parts of the encoder, and keep their output for the first step."""
        for stage in self._model.stages:
            if stage.takes[0] or "source" in stage.roles:
                memory = self._inference.receive(stage.takes[0] * source.count) if stage.takes[0] else None
                self._memory = self._model.encode(stage, source, sdpa, memory)
            if stage.gives[0]:
                self._inference.grid.pipeline.send_on(cast(Tensor, self._memory))

    def keep(self, sentences: Tensor) -> None:
        """Go on with only the sentences at these indices."""
        self._sentences = len(sentences)
        if self._replayed:
            self._replayed.keep(sentences)
            return
        for source in self._sources.values():
            source.keep(sentences)

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Extend hypothesis `parents[i]` of the last step by `tokens[i]`, and return the next log-probabilities.

        They are [hypotheses, vocabulary]. Before the first step, each sentence has one hypothesis. Every sentence has
        the same count of hypotheses, next to one another.
        """
        self._any_rank_goes_on(True)
        self._steps += 1
        if self._replayed and self._replayed.can_take(parents):
            return self._replayed.step(tokens, parents)
        if self._replayed:
            parents = self._stop_replaying(self._replayed, parents)
        log_probs = self._advance(tokens, parents)
        graphs = self._inference.graphs
        if graphs and graphs.is_on and self._steps >= _EAGER_STEPS:
            self._start_replaying(graphs, len(parents) // self._sentences)
        return log_probs

    def _start_replaying(self, graphs: DecodingGraphs, width: int) -> None:
        """Hand the cache's entries to a static cache, so that a CUDA graph can take the next steps.

        `width` is the count of hypotheses that each sentence has.
        """
        attention = self._inference.attention
        cache = StaticCache(self._cache.entries(STEPS_A_GRAPH), attention.backend, attention.dtype)

        @torch.no_grad()
        def step(tokens: Tensor, parents: Tensor) -> Tensor:
            # A sentence that is done may have reached the last position.
            places = cache.advance(parents).clamp(max=self._model.config.max_positions - 1)
            return self._next_log_probs(Tokens(tokens, places), cache)

        self._replayed = ReplayedSteps(graphs, cache, step, self._sentences, width, attention.device)

    def _stop_replaying(self, replayed: ReplayedSteps, parents: Tensor) -> Tensor:
        """Take the entries back from the static cache, and return `parents` as indices among all its hypotheses.

        The entries still have the rows of the sentences that are done.
        """
        self._replayed = None
        self._cache.go_on_from(replayed.cache.entries())
        self.keep(replayed.rows)
        return replayed.in_the_cache(parents)

    def finish(self) -> None:
        """End the decoding of this batch.

        Ranks in lockstep must run as many passes, so one that is done decodes dummy tokens until all are.
        """
        self._replayed = None  # it refers back to this, so only the garbage collector would free the cache
        while self._any_rank_goes_on(False):
            self._cache = self._new_cache()
            idle = torch.arange(self._sentences, device=self._inference.grid.device)
            self._advance(torch.zeros_like(idle), idle)

    def _new_cache(self) -> Cache:
        attention = self._inference.attention
        config = self._model.config
        patterns = [Pattern.of(config, layer.window) for layer in config.layers if layer.stack == "decoder"]
        return Cache(self._sentences, patterns, attention.backend, attention.dtype)

    def _any_rank_goes_on(self, this_one: bool) -> bool:
        """Return whether any rank in lockstep has a step to take. They must all call this."""
        beat()
        group = self._inference.lockstep
        device = self._inference.grid.device
        return bool(group.max_(torch.tensor(int(this_one), device=device))) if group.size > 1 else this_one

    @torch.no_grad()
    def _advance(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Take one step without a CUDA graph, and return the log-probabilities: [hypotheses, vocabulary]."""
        places = self._cache.advance(parents, self._sentences)
        self._counts = self._model.counted_on(self._counts[parents], tokens)
        return self._next_log_probs(Tokens(tokens, places, counts=self._counts), self._cache)

    def _next_log_probs(self, newest: Tokens, cache: StepCache) -> Tensor:
        """Run the newest tokens through the model, and return the next ones' log-probabilities on every stage."""
        model = self._model
        x = self._decode(newest, lambda layer: cache.of_layer(layer.number))
        scores = model.project(log_probabilities, x) if "output" in model.roles else None
        return self._inference.from_last_stage(scores, newest.count, model.outputs)

    def _decode(self, tokens: Tokens, sdpa_of_layer: Callable[[LayerSpec], AttentionBackend]) -> Tensor:
        """Run this rank's parts of the decoder, and return their output: [tokens, d_model]."""

        def context(layer: LayerSpec) -> tuple:
            return sdpa_of_layer(layer), self._sources.get(layer.number), self._memory

        for stage in self._model.stages:
            x: Any = self._inference.receive(stage.takes[1] * tokens.count) if stage.takes[1] else None
            x = self._model.decode(stage, tokens, x, context)
            if stage.gives[1]:
                self._inference.grid.pipeline.send_on(x)
        self._memory = None
        return x
