"""What combines with what, found by asking the same checks that a run and an export ask."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

from manyheads.config.checks import check_parts
from manyheads.config.loading import load_config
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.interop.formats import FORMATS, obstacle
from manyheads.ranks.layout import Layout, layout_problems, refinement_problems

# Each feature as the overrides that turn it on, with any that it cannot do without.
FEATURES = {
    "Decoder alone": ["task=language_modeling"],
    "Decoder as a translator": ["model.encoder_layers=0"],
    "Encoder alone": ["task=classification"],
    "Question answering": ["task=question_answering"],
    "Word positions": ["task=parsing", "model.word_positions=true"],
    "Learned positions": ["model.positions=learned"],
    "Rotary positions": ["model.positions=rotary"],
    "Relative positions": ["model.positions=relative"],
    "Windows": ["model.window=[8, null]"],
    "Linformer": ["model.attention=linformer"],
    "Performer": ["model.attention=performer"],
    "Reformer": ["model.attention=reformer"],
    "Grouped queries": ["model.kv_heads=2"],
    "Query-key norm": ["model.qk_norm=true"],
    "Capped attention": ["model.attention_cap=50"],
    "Attention dropout": ["model.attention_dropout=0.1"],
    "Reversible layers": ["model.reversible=true", "model.norm=pre"],
    "LayerDrop": ["model.layer_drop=0.1"],
    "Experts": ["model.experts=4"],
    "LoRA": ["train.init_from=model", "train.lora.rank=4"],
    "Sparsity": ["train.sparsity={share: 0.5, end: 10}"],
    "R-Drop": ["train.loss=r_drop"],
    "DPO": ["train.init_from=model", "train.loss=dpo"],
    "GRPO": ["train.init_from=model", "train.loss=grpo"],
    "Muon": ["optimizer.name=muon"],
    "Adafactor": ["optimizer.name=adafactor"],
    "Schedule-free": ["optimizer.name=schedule_free"],
    "Moving average": ["optimizer.ema_decay=0.99"],
    "Subword dropout": ["data.subword_dropout=0.1"],
    "Document context": ["data.context=128"],
    "fp16": ["train.precision=fp16"],
    "fp8": ["train.fp8=true"],
    "Tensor split": ["parallel.tensor=2"],
    "Pipeline": ["parallel.pipeline=2"],
    "Context split": ["parallel.context=2"],
    "Zero bubble": ["parallel.pipeline=2", "parallel.zero_bubble=true"],
    "Offloaded activations": ["parallel.activation_offload=true"],
    "ZeRO 2": ["parallel.zero=2"],
    "ZeRO 3": ["parallel.zero=3"],
}


def refusal(overrides: Sequence[str]) -> str | None:
    """Return why the paper's base model cannot be trained with these overrides, or None if it can."""
    try:
        config = _config_with(overrides)
        check_parts(config)
    except UserError as error:
        return str(error).removeprefix("the config: ")
    layout = Layout(config.parallel.tensor, config.parallel.pipeline, 2, config.parallel.context)
    problems = [*layout_problems(config, None, layout, config.parallel.zero), *refinement_problems(config, layout)]
    return problems[0] if problems else None


def refused_pairs() -> dict[tuple[str, str], str]:
    """Return the reason for each two features that do not combine. Two values of one key are no combination."""
    reasons = {}
    for first, second in combinations(FEATURES, 2):
        if _keys(first) & _keys(second):
            continue
        reason = refusal([*FEATURES[first], *FEATURES[second]])
        if reason:
            reasons[first, second] = reason
    return reasons


def as_markdown() -> str:
    """Return the manual's Markdown on the entries of `FEATURES`.

    One table says which others each cannot be trained with, and the formats that its model can be exported to. A
    second has the error message of each such pair.
    """
    pairs = refused_pairs()
    excluded = defaultdict(list)
    for first, second in pairs:
        excluded[first].append(second)
        excluded[second].append(first)
    lines = ["| Feature | Turned on by | Does not combine with | Exports to |", "|---|---|---|---|"]
    for name, overrides in FEATURES.items():
        cells = [name, f"`{' '.join(overrides)}`", ", ".join(excluded[name]), ", ".join(_formats(overrides))]
        lines.append(f"| {' | '.join(cells)} |")
    lines += ["", "| Refused together | Message |", "|---|---|"]
    lines += [f"| {first} and {second} | `{reason}` |" for (first, second), reason in pairs.items()]
    return "\n".join(lines) + "\n"


def _config_with(overrides: Sequence[str]) -> Config:
    """Return the paper's base config with these overrides."""
    return load_config({"extends": "base"}, overrides)


def _keys(feature: str) -> set[str]:
    """Return the config keys that a feature's overrides set."""
    return {override.partition("=")[0] for override in FEATURES[feature]}


def _formats(overrides: Sequence[str]) -> list[str]:
    """Return the formats that can express a model with these overrides."""
    config = _config_with(overrides)
    model = config.resolved_model(labels=2 if config.task.cls.has_labels else 0)
    return [name for name in FORMATS if not obstacle(name, config.task, config.data.vocab_type, model)]
