"""`manyheads prune`: a smaller dense model, of the layers, heads and feed-forward units that matter most."""

import math
from collections.abc import Container
from itertools import islice
from pathlib import Path

import numpy as np

from manyheads.backends.choice import choose_backend
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.tensors import WEIGHTS, write_index, write_tensor_shards
from manyheads.config.choice import PositionsChoice
from manyheads.config.resolved import DataSpec, ModelSpec
from manyheads.config.support import ANY, unsupported_keys
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.examples import Examples
from manyheads.data.loader.stream import share_examples
from manyheads.data.tokenizers.base import with_prefix
from manyheads.decoding.restore import load_whole
from manyheads.errors import UserError
from manyheads.files import new_folder
from manyheads.interop.weights import Weights, fused, hf_order
from manyheads.model.description import describe
from manyheads.model.structure import SIDES
from manyheads.parallel.grid import Grid
from manyheads.surgery.importance import Importance, Layers
from manyheads.tasks.base import Task
from manyheads.tasks.trained import resolved_model, trained_task

_TOKENS_A_BATCH = 512  # small, since gradients of opposite signs cancel within one
_SUPPORTED: dict[str, Container] = dict.fromkeys(
    [
        "encoder_layers",
        "decoder_layers",
        "d_model",
        "d_ff",
        "heads",
        "d_k",
        "max_positions",
        "norm_eps",
        "block_size",
        "embedding_norm",
        "bias",
        "attention_bias",
        "output_bias",
        "tie_embeddings",
        "scale_embeddings",
        "scale_attention",
        "scale_output",
        "kv_heads",
        "d_v",
        "qk_norm",
        "norm",
        "norm_type",
        "activation",
        "sinusoids",
        "start_token",
        "token_types",
        "pooling",
        "output_transform",
        "word_positions",
        "window",
        "global_tokens",
        "random_blocks",
        "expert_every",
        "expert_scale",
        "output_norms",
        "zero_centred_norms",
        "attention_scalar",
        "attention_cap",
        "logit_cap",
    ],
    ANY,
)
_SUPPORTED["positions"] = ["sinusoidal", "learned", "rotary", "relative"]
_Kept = dict[str, np.ndarray]  # by sublayer, whether each of its heads or units stays


def prune(model: Path, data: DataSpec, sizes: dict[str, int], examples: int, output: Path) -> str:
    """Write a pruned copy of a model to `output`, and return what to tell the user.

    `sizes` has the keys of `model` that are to shrink. Importance is measured on about `examples` rows of `data`.
    """
    folder = ModelFolder.find(model)
    folder.card.check_task(data.task, folder.path)
    card = folder.card
    old = folder.card.model
    task = trained_task([folder], data)
    new = _smaller(old, sizes)
    with new_folder(output) as written:
        sample = _sample(task, data, examples)
        whole = load_whole(folder, resolved_model(folder), Grid(choose_backend()), "fp32")
        batches = share_examples(sample, max(_TOKENS_A_BATCH, int(sample.lengths.max())), 0, 1)
        importance = Importance(whole, batches, task.held_out_loss)
        importance.give_up_layers({stack: getattr(new, f"{stack}_layers") for stack in SIDES})
        layers = importance.layers
        kept = _heads_and_units(importance, old, new)
        weights = Weights(folder)
        description = describe(new, card.vocab_size)
        shards = fused(description, lambda name: _cut(weights, name, layers, kept), hf_order(task.tokenizer))
        write_index(written, WEIGHTS, [write_tensor_shards(written, WEIGHTS, 0, shards)])
        card = card.model_copy(update={"model": new, "lora": None})
        card.write_with_tokenizer(written, folder.tokenizer_file.read_bytes())
    return _summary(output, old, new, layers, card.vocab_size)


def _summary(output: Path, old: ModelSpec, new: ModelSpec, layers: Layers, vocab_size: int) -> str:
    """Return a message that says how many parameters are left, and which layers they are from."""
    before = _parameters_in_layers(old, vocab_size)
    after = _parameters_in_layers(new, vocab_size)
    by_stack = []
    for stack, kept in layers.items():
        if kept:
            numbers = ", ".join(str(layer.number) for layer in kept)
            by_stack.append(f"{stack} layers {numbers}")
    left = "; ".join(by_stack)
    return f"{output} has {after:,} of the {before:,} parameters outside the embeddings, from {left}. Now fine-tune it"


def _smaller(model: ModelSpec, sizes: dict[str, int]) -> ModelSpec:
    """Return the model's spec with these smaller sizes. Refuse a model that cannot be pruned to them."""
    if not sizes:
        raise UserError("say what to keep: --heads, --d-ff, --encoder-layers or --decoder-layers")
    for key, size in sizes.items():
        if size > getattr(model, key):
            raise UserError(f"cannot keep {size} of model.{key}={getattr(model, key)}")
    by_name = model.model_copy(update={"positions": PositionsChoice.model_construct(name=model.positions.name)})
    if misfits := unsupported_keys(by_name, _SUPPORTED):
        raise UserError(f"a model with {misfits[0].partition(' (')[0]} cannot be pruned")
    if isinstance(model.window, tuple) and {"encoder_layers", "decoder_layers"} & sizes.keys():
        raise UserError("the layers of a model with several windows cannot be pruned, since each would get another's")
    if sizes.get("heads", model.heads) == model.heads:
        return model.model_copy(update=sizes)
    if model.key_heads < model.heads:
        raise UserError(f"heads that share their keys (model.kv_heads={model.kv_heads}) cannot be pruned")
    return model.model_copy(update=sizes | {"d_k": model.key_size, "d_v": model.value_size, "kv_heads": None})


def _sample(task: Task, data: DataSpec, count: int) -> Examples:
    """Return examples of about `count` training rows: the first ones of each corpus, in equal shares."""
    parts = []
    corpora = training_corpora(data)
    for corpus in corpora:
        rows = (row for row in corpus.rows(labels=task.labels if task.has_labels else None) if all(row[:2]))
        share = math.ceil(count / len(corpora))
        taken = [(with_prefix(corpus.prefix, row[0]), *row[1:]) for row in islice(rows, share)]
        if taken:
            parts.append(task.between(*corpus.languages).for_scoring(taken))
    if not parts:
        raise UserError("importance is measured on data.train, and that has no examples")
    return Examples.join(parts)


def _heads_and_units(importance: Importance, old: ModelSpec, new: ModelSpec) -> _Kept:
    """Return which heads or feed-forward units each sublayer keeps: its most important, as many as `new` has.

    A relative bias belongs to a stack, so its layers then keep the same heads.
    """
    size_keys = {}  # by each sublayer's last matrix, the key of `model` that counts the parts of its inputs
    for layers in importance.layers.values():
        for layer in layers:
            for kind in layer.sublayers:
                if kind == "feed_forward":
                    size_keys[f"{layer.name}.{kind}.down"] = "d_ff"
                else:
                    size_keys[f"{layer.name}.{kind}.out"] = "heads"
    scores = importance.of_inputs(list(size_keys), {name: getattr(old, key) for name, key in size_keys.items()})
    if old.positions.name == "relative":
        for stack in SIDES:
            together = [name for name in scores if name.startswith(stack) and ".self_attention." in name]
            scores |= dict.fromkeys(together, np.sum([scores[name] for name in together], axis=0))
    places = {name: (-values).argsort(kind="stable").argsort() for name, values in scores.items()}  # 0 is the best
    return {name.rpartition(".")[0]: places[name] < getattr(new, key) for name, key in size_keys.items()}


def _cut(weights: Weights, name: str, layers: Layers, kept: _Kept) -> np.ndarray:
    """Return the pruned model's tensor `name`, cut from the old model's `weights`. Matrices are [outputs, inputs]."""
    first, second, *rest = name.split(".")
    if first == "positions" and weights.model.positions.name == "relative":
        stack = next(stack for stack, side in SIDES.items() if side == second)
        return weights[name][:, kept[f"{layers[stack][0].name}.self_attention"]]
    if first not in SIDES:
        return weights[name]
    layer = layers[first][int(second)].name
    values = weights[".".join([layer, *rest])]
    sublayer, part = rest[:2]
    is_last_projection = part in ("out", "down")
    if sublayer == "norms" or part.endswith("_norm") or (is_last_projection and values.ndim == 1):
        return values
    axis = 1 if is_last_projection else 0
    stays = kept[f"{layer}.{sublayer}"]
    return values.compress(np.repeat(stays, values.shape[axis] // len(stays)), axis)


def _parameters_in_layers(model: ModelSpec, vocab_size: int) -> int:
    """Return how many parameters the model has outside its embeddings and positions."""
    shapes = describe(model, vocab_size).shapes.items()
    return sum(math.prod(shape) for name, shape in shapes if not name.startswith(("embeddings.", "positions.")))
