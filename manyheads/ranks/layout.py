"""Choosing a layout of ranks, and refusing one that cannot work before any rank starts."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from manyheads.config.limits import MOST_RANKS, MOST_RANKS_A_NODE
from manyheads.config.model import ModelConfig
from manyheads.config.schema import Config
from manyheads.data.manifest import Manifest
from manyheads.data.tokenizers.base import TOKENIZER_FILE
from manyheads.errors import UserError
from manyheads.memory import free_memory
from manyheads.model.description import describe
from manyheads.ranks.machine import core_count

_SHORTEST_SENTENCE = 2  # a token and the end token
_SPLIT_SIZES = ("heads", "kv_heads", "d_ff", "experts")
_DECODING_WEIGHT_BYTES = 8 << 30  # on one rank
_WIDEST_DECODING_SPLIT = 8  # a node's GPUs
_FEWEST_TOKENS_A_CORE = 256  # with fewer, a CPU rank spends its step on the exchange of gradients


class Layout(NamedTuple):
    tensor: int = 1
    pipeline: int = 1
    data: int = 1

    @property
    def ranks(self) -> int:
        return math.prod(self)


def choose_layout(config: Config, manifest: Manifest | None, ranks: int | None = None, gpus: int = 0) -> Layout:
    """The config's layout, with `data: auto` settled. `ranks` is given if they have been started or requested."""
    parallel = config.parallel
    model_ranks = parallel.tensor * parallel.pipeline
    if parallel.data != "auto":
        data = parallel.data
    elif ranks or gpus:
        data = max((ranks or gpus) // model_ranks, 1)
    else:
        unit = parallel.shard_group or parallel.expert
        data = max(_data_ranks_on_cpu(config, manifest) // unit, 1) * unit
    layout = Layout(parallel.tensor, parallel.pipeline, data)
    check_sizes(config, manifest)
    if (ranks or 0) > MOST_RANKS:
        raise UserError(f"{ranks:,} ranks are over the limit of {MOST_RANKS:,}")

    problems = [*layout_problems(config, manifest, layout, parallel.zero), *refinement_problems(config, layout)]
    shape = "tensor {} x pipeline {} x data {}".format(*layout)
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
    for problem in cuts_problems(config):
        raise UserError(f"{problem}. Set parallel.cuts=null to have them chosen")
    return layout


def decoding_layout(config: Config, ranks: int) -> Layout:
    """Training's tensor split, and as few stages as leave room to decode. ZeRO, which decoding lacks, may have been
    all that let the model fit. It lacks `parallel.expert` too, so a model with experts may need a wider split."""
    tensor = math.gcd(ranks, config.parallel.tensor)
    widest = max(_WIDEST_DECODING_SPLIT if config.model.experts else 1, tensor)
    usable = [
        layout
        for layout in layouts_of(ranks)
        if layout.tensor % tensor == 0 and layout.tensor <= widest and not any(split_problems(config.model, layout))
    ]
    return min(usable, key=lambda layout: max(decoding_bytes(config, layout), _DECODING_WEIGHT_BYTES))


def decoding_bytes(config: Config, layout: Layout) -> int:
    """Of the 16-bit weights on the fullest rank."""
    model = describe(config.resolved_model(), expected_vocab_size(config))
    return 2 * max(model.parameter_count(layers, layout.tensor) for layers in model.stages(layout.pipeline))


def layouts_of(ranks: int) -> list[Layout]:
    return [Layout(t, p, ranks // (t * p)) for t in _divisors(ranks) for p in _divisors(ranks // t)]


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def local_problems(layout: Layout) -> Iterator[str]:
    if layout.ranks > MOST_RANKS_A_NODE:
        yield f"{layout.ranks:,} ranks on one machine are over the limit of {MOST_RANKS_A_NODE:,}"


def split_problems(model: ModelConfig, layout: Layout) -> Iterator[str]:
    for key in _SPLIT_SIZES:
        if (getattr(model, key) or 0) % layout.tensor:
            yield f"parallel.tensor={layout.tensor} does not divide model.{key}={getattr(model, key)}"
    if layout.pipeline > model.depth:
        yield f"parallel.pipeline={layout.pipeline} is more than the model's {model.depth} layers, the output included"


def layout_problems(config: Config, manifest: Manifest | None, layout: Layout, zero: int) -> Iterator[str]:
    yield from split_problems(config.model, layout)
    if layout.tensor > 1 and (teacher := config.train.loss.build(config.train).teacher()):
        yield from (f"{problem} of the teacher" for problem in split_problems(teacher.config, Layout(layout.tensor)))
    if layout.pipeline > 1 and zero > 1:
        yield f"a pipeline needs parallel.zero=1, not {zero}"
    if layout.data > (sentences := _sentences_a_step(config, manifest)):
        yield (
            f"train.batch_tokens={config.train.batch_tokens} is about {sentences} sentences, "
            f"too few to feed {layout.data} data ranks"
        )


def refinement_problems(config: Config, layout: Layout) -> Iterator[str]:
    model, parallel = config.model, config.parallel
    expert, group, virtual_stages = parallel.expert, parallel.shard_group, parallel.virtual_stages
    if expert > 1 and not model.experts:
        yield f"parallel.expert={expert} needs model.experts"
    elif expert > 1 and model.experts % (expert * layout.tensor):
        holders = f"parallel.expert={expert} x parallel.tensor={layout.tensor}"
        yield f"{holders} does not divide model.experts={model.experts}"
    if (group or layout.data) % expert:
        among = f"parallel.shard_group={group}" if group else f"the {layout.data} data ranks"
        yield f"parallel.expert={expert} does not divide {among}"
    if group and parallel.zero != 3:
        yield f"parallel.shard_group={group} needs parallel.zero=3"
    elif group and layout.data % group:
        yield f"parallel.shard_group={group} does not divide the {layout.data} data ranks"
    if virtual_stages > 1 and layout.pipeline == 1:
        yield f"parallel.virtual_stages={virtual_stages} needs a pipeline"
    elif virtual_stages > 1 and layout.pipeline * virtual_stages > model.depth:
        yield (
            f"parallel.pipeline={layout.pipeline} x parallel.virtual_stages={virtual_stages} is more than the model's "
            f"{model.depth} layers, the output included"
        )


def cuts_problems(config: Config) -> Iterator[str]:
    """Yield the reason why `parallel.cuts` does not suit the model or the count of stages, if there is one."""
    cuts = config.parallel.cuts
    stages = config.parallel.stages
    depth = config.model.depth
    if cuts is not None and (len(cuts) != stages - 1 or cuts != sorted(set(cuts)) or max(cuts, default=0) >= depth):
        yield f"parallel.cuts={cuts} must be {stages - 1} rising numbers from 1 to {depth - 1} for {stages} stages"


def check_sizes(config: Config, manifest: Manifest | None) -> None:
    for key in ("batch_tokens", "micro_batch_tokens"):
        if manifest and (tokens := getattr(config.train, key)) < manifest.longest:
            raise UserError(
                f"train.{key}={tokens} cannot hold the longest training sentence: raise it to {manifest.longest}, "
                "or prepare with a lower data.max_length"
            )


def _sentences_a_step(config: Config, manifest: Manifest | None) -> int:
    return max(int(config.train.batch_tokens / (manifest.mean_length if manifest else _SHORTEST_SENTENCE)), 1)


def _nearest(config: Config, manifest: Manifest | None, wanted: Layout, ranks: int) -> list[str]:
    """As overrides to paste. They use `ranks` ranks, or as nearly as many as can be used."""
    model, sentences = config.model, _sentences_a_step(config, manifest)
    largest = [
        Layout(tensor, pipeline, min(ranks // (tensor * pipeline), sentences))
        for tensor in _divisors(math.gcd(*(getattr(model, key) or 0 for key in _SPLIT_SIZES)))
        for pipeline in range(1, min(model.depth, ranks // tensor) + 1)
    ]
    usable = max(layout.ranks for layout in largest)
    workable = [layout for layout in largest if layout.ranks == usable]
    workable.sort(key=lambda layout: sum(abs(math.log(a / b)) for a, b in zip(layout, wanted, strict=True)))
    return [
        "parallel.tensor={} parallel.pipeline={} parallel.data={}".format(*layout)
        + f" parallel.zero={1 if layout.pipeline > 1 else config.parallel.zero}"
        + _without_unfit_refinements(config, layout)
        for layout in workable[:3]
    ]


def _without_unfit_refinements(config: Config, layout: Layout) -> str:
    plain = {"expert": 1, "virtual_stages": 1, "shard_group": "null"}
    if not any(refinement_problems(config, layout)) and not (config.parallel.shard_group and layout.pipeline > 1):
        return ""
    return "".join(f" parallel.{key}={value}" for key, value in plain.items() if key in config.parallel.refinements)


def expected_vocab_size(config: Config) -> int:
    """That of the tokenizer which the run has or is given, and otherwise the size that it will learn."""
    data = config.data
    if (prepared := config.data_dir / TOKENIZER_FILE).exists():
        return len(data.vocab_type.build(prepared, False))
    if data.tokenizer is None:
        return data.vocab_size
    with tempfile.TemporaryDirectory() as scratch:  # adopting it may add special tokens
        (adopted := Path(scratch, TOKENIZER_FILE)).write_bytes(data.vocab_type.cls.adopt(data.tokenizer))
        return len(data.vocab_type.build(adopted, False))


def cpu_model_bytes(config: Config) -> int:
    """At the peak of an fp32 step: two copies of the weights, two of the gradients, and the optimizer's state."""
    states = len(config.optimizer.cls.state) + (1 if config.optimizer.ema_decay else 0)
    model = describe(config.resolved_model(), expected_vocab_size(config))
    return (16 + 4 * states) * model.parameter_count()


def _data_ranks_on_cpu(config: Config, manifest: Manifest | None) -> int:
    """A rank a core beats threads, while each has enough tokens and the copies of the model fit in memory."""
    model, train = config.model, config.train
    activations = (
        4 * min(train.micro_batch_tokens, train.batch_tokens) * model.depth * (30 * model.d_model + model.d_ff)
    )
    replica_bytes = cpu_model_bytes(config) + activations + (500 << 20)
    limits = (
        core_count() // (config.parallel.tensor * config.parallel.pipeline),
        train.batch_tokens // _FEWEST_TOKENS_A_CORE,
        _sentences_a_step(config, manifest),
        free_memory() // replica_bytes,
    )
    return max(min(limits), 1)
