"""Choosing a layout of ranks, and refusing one that cannot work before any rank starts."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from manyheads.backends.choice import core_count
from manyheads.config.limits import MOST_RANKS, MOST_RANKS_A_NODE
from manyheads.config.model import ModelConfig
from manyheads.config.parallel import ParallelConfig
from manyheads.config.schema import Config
from manyheads.data.manifest import Manifest
from manyheads.data.tokenizers.expected import expected_vocab_size
from manyheads.errors import UserError
from manyheads.memory import free_memory
from manyheads.model.description import describe

_SHORTEST_SENTENCE = 2  # a token and the end token
_SPLIT_SIZES = ("heads", "kv_heads", "d_ff", "experts")
_DECODING_WEIGHT_BYTES = 8 << 30  # on one rank
_WIDEST_DECODING_SPLIT = 8  # a node's GPUs
_FEWEST_TOKENS_A_CORE = 256  # with fewer, a CPU rank spends its step on the exchange of gradients


class Layout(NamedTuple):
    """A split of a job's ranks: the degrees of tensor, pipeline, data and context parallelism."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    context: int = 1

    def __str__(self) -> str:
        context = f" x context {self.context}" if self.context > 1 else ""
        return f"tensor {self.tensor} x pipeline {self.pipeline} x data {self.data}{context}"

    @property
    def gradient_ranks(self) -> int:
        """The count of ranks that sum their gradients, and between which ZeRO and experts may divide the weights."""
        return self.data * self.context

    @property
    def ranks(self) -> int:
        """The count of ranks in all."""
        return math.prod(self)


def choose_layout(config: Config, manifest: Manifest | None, ranks: int | None = None, gpus: int = 0) -> Layout:
    """Return the config's layout, with `data: auto` settled. Refuse one that cannot work, naming the nearest that can.

    `ranks` is given if they have been started or requested. `gpus` is the count on this machine.
    """
    parallel = config.parallel
    model_ranks = parallel.ranks_an_example
    if parallel.data != "auto":
        data = parallel.data
    elif ranks or gpus:
        data = max((ranks or gpus) // model_ranks, 1)
    else:
        unit = fewest_data_ranks(parallel)
        data = max(_data_ranks_on_cpu(config, manifest) // unit, 1) * unit
    layout = Layout(parallel.tensor, parallel.pipeline, data, parallel.context)
    check_sizes(config, manifest)
    if (ranks or 0) > MOST_RANKS:
        raise UserError(f"{ranks:,} ranks are over the limit of {MOST_RANKS:,}")

    problems = [*layout_problems(config, manifest, layout, parallel.zero), *refinement_problems(config, layout)]
    shape = str(layout)
    if ranks and layout.ranks != ranks:
        problems.append(f"{shape} is {layout.ranks} ranks, but the job has {ranks}")
    elif not ranks and 0 < gpus < layout.ranks:
        problems.append(f"{shape} is {layout.ranks} ranks, but this machine has {gpus} GPUs")
    elif not ranks:
        problems += local_problems(layout)
    if problems:
        nearest = _nearest(config, manifest, layout, ranks or min(layout.ranks, gpus or MOST_RANKS_A_NODE))
        raise UserError(
            f"this layout cannot work: {'; '.join(problems)}. The nearest that can:\n  " + "\n  ".join(nearest)
        )
    cuts_problem = next(cuts_problems(parallel, config.model.depth), None)
    if cuts_problem:
        raise UserError(f"{cuts_problem}. Set parallel.cuts=null to have them chosen")
    return layout


def fewest_data_ranks(parallel: ParallelConfig) -> int:
    """Return the count of data ranks of which `parallel.shard_group` and `parallel.expert` need a multiple."""
    return math.lcm(parallel.shard_group or parallel.expert, parallel.context) // parallel.context


def decoding_layout(config: Config, ranks: int) -> Layout:
    """Return a layout of this many ranks for decoding: training's tensor split, and as few stages as leave room.

    ZeRO, which decoding lacks, may have been all that let the model fit. It lacks `parallel.expert` too, so a model
    with experts may need a wider split.
    """
    tensor = math.gcd(ranks, config.parallel.tensor)
    widest = max(_WIDEST_DECODING_SPLIT if config.model.experts else 1, tensor)
    usable = [
        layout
        for layout in layouts_of(ranks)
        if layout.tensor % tensor == 0 and layout.tensor <= widest and not any(split_problems(config.model, layout))
    ]
    return min(usable, key=lambda layout: max(decoding_bytes(config, layout), _DECODING_WEIGHT_BYTES))


def decoding_bytes(config: Config, layout: Layout) -> int:
    """Return the bytes of 16-bit weights on the layout's fullest rank."""
    model = describe(config.resolved_model(), expected_vocab_size(config))
    return 2 * max(model.parameter_count(layers, layout.tensor) for layers in model.stages(layout.pipeline))


def layouts_of(ranks: int, context: int = 1) -> list[Layout]:
    """Return every layout of exactly this many ranks with this context split, whether or not it suits a model."""
    others = 0 if ranks % context else ranks // context
    return [
        Layout(tensor, pipeline, others // (tensor * pipeline), context)
        for tensor in _divisors(others)
        for pipeline in _divisors(others // tensor)
    ]


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def local_problems(layout: Layout) -> Iterator[str]:
    """Yield the reason why the layout has too many ranks for one machine, if it has."""
    if layout.ranks > MOST_RANKS_A_NODE:
        yield f"{layout.ranks:,} ranks on one machine are over the limit of {MOST_RANKS_A_NODE:,}"


def split_problems(model: ModelConfig, layout: Layout) -> Iterator[str]:
    """Yield each reason why the model cannot be divided between the layout's tensor ranks and pipeline stages."""
    for key in _SPLIT_SIZES:
        if (getattr(model, key) or 0) % layout.tensor:
            yield f"parallel.tensor={layout.tensor} does not divide model.{key}={getattr(model, key)}"
    if model.heads % (layout.tensor * layout.context) and layout.context > 1:
        split = f"parallel.tensor={layout.tensor} x parallel.context={layout.context}"
        yield f"{split} does not divide model.heads={model.heads}"
    if layout.pipeline > model.depth:
        yield f"parallel.pipeline={layout.pipeline} is more than the model's {model.depth} layers, the output included"


def layout_problems(config: Config, manifest: Manifest | None, layout: Layout, zero: int) -> Iterator[str]:
    """Yield each reason why the layout does not suit the model, its teacher, this ZeRO stage or the batch size."""
    yield from split_problems(config.model, layout)
    teacher = config.train.loss.build(config.train).teacher() if layout.tensor > 1 else None
    if teacher:
        yield from (f"{problem} of the teacher" for problem in split_problems(teacher.config, Layout(layout.tensor)))
    if layout.pipeline > 1 and zero == 3:
        yield "a pipeline needs parallel.zero=1 or 2, not 3"
    sentences = _sentences_a_step(config.train.batch_tokens, manifest)
    if layout.data > sentences:
        yield (
            f"train.batch_tokens={config.train.batch_tokens} is about {sentences} sentences, "
            f"too few to feed {layout.data} data ranks"
        )


def refinement_problems(config: Config, layout: Layout) -> Iterator[str]:
    """Yield each reason why a key such as `parallel.expert` or `virtual_stages` does not suit the layout or model."""
    model = config.model
    parallel = config.parallel
    expert = parallel.expert
    group = parallel.shard_group
    virtual_stages = parallel.virtual_stages
    if expert > 1 and not model.experts:
        yield f"parallel.expert={expert} needs model.experts"
    elif expert > 1 and model.experts % (expert * layout.tensor):
        holders = f"parallel.expert={expert} x parallel.tensor={layout.tensor}"
        yield f"{holders} does not divide model.experts={model.experts}"
    sharing = f"the {layout.gradient_ranks} data {'and context ' if layout.context > 1 else ''}ranks"
    if (group or layout.gradient_ranks) % expert:
        among = f"parallel.shard_group={group}" if group else sharing
        yield f"parallel.expert={expert} does not divide {among}"
    if group and parallel.zero != 3:
        yield f"parallel.shard_group={group} needs parallel.zero=3"
    elif group and layout.gradient_ranks % group:
        yield f"parallel.shard_group={group} does not divide {sharing}"
    if parallel.zero_bubble and layout.pipeline == 1:
        yield "parallel.zero_bubble needs a pipeline"
    elif parallel.zero_bubble and config.train.fp8:
        yield "parallel.zero_bubble makes the weights' gradients in 16 bits, and train.fp8 in 8"
    if virtual_stages > 1 and layout.pipeline == 1:
        yield f"parallel.virtual_stages={virtual_stages} needs a pipeline"
    elif virtual_stages > 1 and layout.pipeline * virtual_stages > model.depth:
        yield (
            f"parallel.pipeline={layout.pipeline} x parallel.virtual_stages={virtual_stages} is more than the model's "
            f"{model.depth} layers, the output included"
        )


def cuts_problems(parallel: ParallelConfig, depth: int) -> Iterator[str]:
    """Yield the reason why `parallel.cuts` does not suit the model's depth or the count of stages, if there is one."""
    cuts = parallel.cuts
    stages = parallel.stages
    if cuts is not None and (len(cuts) != stages - 1 or cuts != sorted(set(cuts)) or max(cuts, default=0) >= depth):
        yield f"parallel.cuts={cuts} must be {stages - 1} rising numbers from 1 to {depth - 1} for {stages} stages"


def check_sizes(config: Config, manifest: Manifest | None) -> None:
    """Refuse a batch or a micro-batch that is too small for the longest training sentence, if the data is prepared."""
    if not manifest:
        return
    for key in ("batch_tokens", "micro_batch_tokens"):
        tokens = getattr(config.train, key)
        if tokens < manifest.longest:
            raise UserError(
                f"train.{key}={tokens} cannot hold the longest training sentence: raise it to {manifest.longest}, "
                "or prepare with a lower data.max_length"
            )


def _sentences_a_step(batch_tokens: int, manifest: Manifest | None) -> int:
    """Return about how many sentences a batch holds. Until the data is prepared, that is the most that it could."""
    length = manifest.mean_length if manifest else _SHORTEST_SENTENCE
    return max(int(batch_tokens / length), 1)


def _nearest(config: Config, manifest: Manifest | None, wanted: Layout, ranks: int) -> list[str]:
    """Return up to three layouts that can work and are most like the wanted one, each as overrides to paste.

    They use `ranks` ranks, or as nearly as many as can be used.
    """
    model = config.model
    sentences = _sentences_a_step(config.train.batch_tokens, manifest)
    widest_split = math.gcd(*(getattr(model, key) or 0 for key in _SPLIT_SIZES))
    largest = [
        Layout(tensor, pipeline, min(ranks // (tensor * context * pipeline), sentences), context)
        for tensor in _divisors(widest_split)
        for context in _divisors(model.heads // tensor if wanted.context > 1 else 1)
        for pipeline in range(1, min(model.depth, ranks // (tensor * context)) + 1)
    ]
    usable = max(layout.ranks for layout in largest)
    workable = [layout for layout in largest if layout.ranks == usable]
    workable.sort(key=partial(_distance, wanted))
    return [" ".join(as_overrides(config, layout)) for layout in workable[:3]]


def workable_layouts(config: Config, manifest: Manifest | None, ranks: int) -> list[Layout]:
    """Return the layouts of exactly this many ranks that suit the config, those most like its own first."""
    parallel = config.parallel
    own = Layout(parallel.tensor, parallel.pipeline, max(ranks // parallel.ranks_an_example, 1), parallel.context)
    layouts = [layout for context in _divisors(parallel.context) for layout in layouts_of(ranks, context)]
    workable = [layout for layout in layouts if not any(layout_problems(config, manifest, layout, zero=1))]
    return sorted(workable, key=partial(_distance, own))


def _distance(one: Layout, other: Layout) -> float:
    return sum(abs(math.log(a / b)) for a, b in zip(one, other, strict=True))


def as_overrides(config: Config, layout: Layout) -> list[str]:
    """Return the `key=value` words that give the config this layout, without what does not suit it."""
    words = [f"parallel.{key}={size}" for key, size in layout._asdict().items()]
    if layout.context == config.parallel.context == 1:
        words.remove("parallel.context=1")
    words.append(f"parallel.zero={min(config.parallel.zero, 2 if layout.pipeline > 1 else 3)}")
    words += _without_unfit_refinements(config, layout)
    if config.parallel.cuts and (layout.pipeline != config.parallel.pipeline or "parallel.virtual_stages=1" in words):
        words.append("parallel.cuts=null")
    return words


def _without_unfit_refinements(config: Config, layout: Layout) -> list[str]:
    """Return overrides that turn the config's refinements off, or none if they all suit this layout."""
    plain = {"expert": 1, "virtual_stages": 1, "zero_bubble": "false", "shard_group": "null"}
    if not any(refinement_problems(config, layout)) and not (config.parallel.shard_group and layout.pipeline > 1):
        return []
    return [f"parallel.{key}={value}" for key, value in plain.items() if key in config.parallel.refinements]


def cpu_model_bytes(config: Config) -> int:
    """Return the bytes that one copy of the model takes at the peak of an fp32 step, without its activations.

    They are two copies of the weights, two of the gradients, and the optimizer's state.
    """
    states = len(config.optimizer.cls.state) + (1 if config.optimizer.ema_decay else 0)
    model = describe(config.resolved_model(), expected_vocab_size(config))
    return (16 + 4 * states) * model.parameter_count()


def _data_ranks_on_cpu(config: Config, manifest: Manifest | None) -> int:
    """Return how many data ranks to start on a machine with no GPU.

    A rank a core beats threads, while each has enough tokens and the copies of the model fit in memory.
    """
    model = config.model
    train = config.train
    pass_tokens = min(train.micro_batch_tokens, train.batch_tokens)
    activations = 4 * pass_tokens * model.depth * (30 * model.d_model + model.d_ff)
    replica_bytes = cpu_model_bytes(config) + activations + (500 << 20)
    limits = (
        core_count() // config.parallel.ranks_an_example,
        train.batch_tokens // _FEWEST_TOKENS_A_CORE,
        _sentences_a_step(train.batch_tokens, manifest),
        free_memory() // replica_bytes,
    )
    return max(min(limits), 1)
