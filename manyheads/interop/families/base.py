"""The interface of a model family: tables of how its config and its tensors' names correspond to ours, either way."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from manyheads.config.choice import TaskChoice
from manyheads.config.policy import keys_with
from manyheads.config.reading import validate
from manyheads.config.resolved import ModelSpec
from manyheads.config.seams import FAMILIES, TASKS
from manyheads.config.support import shown
from manyheads.data.tokenizers.bundle import Bundle
from manyheads.errors import UserError
from manyheads.interop.hf_files import Tensors
from manyheads.interop.weights import KEPT, Weights
from manyheads.model.structure import SIDES

# transformers' kinds of head, as its AutoModelFor classes name them.
HEADS = ("Seq2SeqLM", "CausalLM", "MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering")
ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
ACTIVATIONS |= {"swish": "swish", "silu": "swish"}
OWN_KEY = "manyheads"  # in config.json, for what transformers has no place for
HfConfig = dict[str, Any]

_NOT_IN_THE_FUNCTION = keys_with(ModelSpec, only_in_training=True) | {"block_size", "labels"}
_BIASES = ("bias", "attention_bias", "output_bias")
_SOME_IDS = {"bos": 0, "pad": 1, "eos": 2}


class Family:
    """A kind of model in transformers, as tables that serve both import and export.

    A subclass fills in the tables, and overrides a method where a table cannot say how the two libraries differ.
    """

    model_types: ClassVar[dict[str, str]]  # as config.json names each, and how the names of its classes begin
    heads: ClassVar[dict[str, str]] = {"Seq2SeqLM": "ForConditionalGeneration"}  # and how they end
    takes_any: ClassVar[bool] = False  # any model that it can express may be exported as it, and not only its imports

    # The config. A model fits if its settings come back as they were from the family's config.
    settings: ClassVar[HfConfig] = {}  # the keys of `model` that are the same for all of the family
    keys: ClassVar[dict[str, str]] = {}  # config.json's keys, each with its key of `model`. Two for one must agree
    defaults: ClassVar[HfConfig] = {}  # of config.json's keys
    may_be_null: ClassVar[tuple[str, ...]] = ()  # those of them for which null does not mean the default
    fixed: ClassVar[HfConfig] = {}  # config.json's keys that can be imported with one value only
    activations: ClassVar[dict[str, str]] = ACTIVATIONS
    folded: ClassVar[dict[str, list | None]] = {}  # by key, the values that `written` can work in. None means any

    # The tensors. In `names`, a module here has `*` for its stack or side and `#` for a number. Its name in
    # transformers has `{stack}` and `{0}` for those.
    names: ClassVar[dict[str, str]] = {}
    prefix: ClassVar[str] = ""  # of the names, unless the model was saved without its head
    aliases: ClassVar[dict[str, tuple[str, ...]]] = {}  # the other names that a tensor may be stored under
    derived: ClassVar[str] = r"position_ids$"  # finds those that are not weights
    is_transposed: ClassVar[bool] = False  # its layers' matrices are [inputs, outputs]
    skipped_positions: ClassVar[int] = 0  # rows at the start of its learned table, which it never uses
    spare: ClassVar[tuple[str, ...]] = ()  # parameters of ours that are stored if it has them, for other tasks

    # The tokenizer.
    specials: ClassVar[dict[str, str]] = {"pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>", "mask": "<mask>"}
    has_t5s_tokenizer: ClassVar[bool] = False
    rowless_tokens: ClassVar[tuple[str, ...]] = ()  # that it may have although the model has no embedding for them

    def hf_name(self, model: ModelSpec, name: str) -> str:
        """Return transformers' name for a tensor that `Weights` names. `names` may list it, or else its module."""
        stacks = (stack for stack, side in SIDES.items() if re.match(rf"(positions\.)?({stack}|{side})", name))
        stack = next(stacks, "")
        numbered = re.sub(r"\d+", "#", name)
        module, _, leaf = numbered.rpartition(".")
        for key, ending in ((numbered, ""), (module, f".{leaf}")):
            template = self.names.get(key) or self.names.get(re.sub("encoder|decoder|source|target", "*", key))
            if template:
                return template.format(*re.findall(r"\d+", name), stack=stack) + ending
        raise UserError(f"{type(self).__name__} has no name for the tensor {name}")

    # Import

    def filled_in(self, hf_config: HfConfig) -> HfConfig:
        """Return the content of a config.json with the defaults of the keys that it leaves out."""
        given = {key: value for key, value in hf_config.items() if value is not None or key in self.may_be_null}
        return self.defaults | given

    def head(self, hf_config: HfConfig) -> str:
        """Return the kind of head that a config names. A model saved without one is taken to have the first."""
        architecture, *_ = hf_config.get("architectures") or ["Model"]
        for head, ending in self.heads.items():
            if architecture.endswith(ending):
                return head
        if not architecture.endswith(("Model", "ForPreTraining")):
            raise refusal("architectures", architecture, [f"*{ending}" for ending in self.heads.values()])
        return next(iter(self.heads))

    def model_from_hf(self, hf_config: HfConfig) -> HfConfig:
        """Return the keys of `model` for a config of transformers, which has its defaults filled in.

        A config that no model here matches is refused.
        """
        for key, value in self.fixed.items():
            if hf_config.get(key, value) != value:
                raise refusal(key, hf_config[key], [value])
        values: HfConfig = {}
        for hf_key, key in self.keys.items():
            value = hf_config.get(hf_key)
            if value is None:
                raise UserError(f"has no {hf_key}")
            if key == "activation":
                value = self.activations.get(str(value))
                if not value:
                    raise refusal(hf_key, hf_config[hf_key], list(self.activations))
            if values.setdefault(key, value) != value:
                raise UserError(
                    f"has {hf_key}={value} beside another stack's {values[key]}, and ours are alike in that"
                )
        if "Seq2SeqLM" in self.heads and "start_token" not in self.settings:
            values["start_token"] = _start_token(hf_config)
        return self.settings | values | {"origin": hf_config["model_type"]}

    def completed(self, model: ModelSpec, tensors: Tensors) -> ModelSpec:
        """Return the spec with any settings that only the tensors show. Refuse tied tensors whose values differ."""
        for name in self.aliases:
            if unlike := tensors.unlike(name):
                raise refusal("tie_word_embeddings", f"false ({unlike[0]} is not {name})", [True])
        return model

    def read(self, tensors: Tensors, model: ModelSpec, name: str) -> np.ndarray:
        """Return the tensor that `Weights` calls `name`, from transformers' tensors. It is the inverse of `written`."""
        values = tensors[self.hf_name(model, name)]
        return values[self.skipped_positions :] if re.fullmatch(r"positions\.\w+\.weight", name) else values

    def kept(self, tensors: Tensors, model: ModelSpec) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the names and values of the tensors to store beside the model's parameters, once those are read."""
        for name in self.spare:
            if self.hf_name(model, name) in tensors.unread:
                yield name, self.read(tensors, model, name)
        for name in self._position_tables(model):
            yield KEPT + name, tensors[name][: self.skipped_positions]
        yield from ((KEPT + name, tensors[name]) for name in tensors.unread if not re.search(self.derived, name))

    def frames(self, bundle: Bundle, generation: HfConfig) -> HfConfig:
        """Return its tokenizer's conventions: the tokens `before` and `after` a sentence, and any `languages`."""
        return {}

    def with_tokenizer(self, model: ModelSpec, bundle: Bundle) -> ModelSpec:
        """Return the spec with any settings that only its tokenizer shows."""
        return model

    # Export

    def misfits(self, model: ModelSpec, head: str) -> list[str]:
        """Return a phrase for each thing about the model that this family cannot express."""
        if head not in self.heads or (model.labels and model.decoder_layers):
            return ["its task"]
        hf_config = self.defaults | self.model_to_hf(model, head, _SOME_IDS)
        try:
            back = _described(validate(ModelSpec, self.model_from_hf(hf_config), "it"))
        except UserError as error:
            return [f"its config there {error}"]
        return [
            f"model.{key}={shown(value)} (it takes {shown(back.get(key))})"
            for key, value in _described(model).items()
            if value != back.get(key) and not self._is_folded(key, value)
        ]

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        """Return transformers' config for a model with this head. `ids` are the special tokens' there, by role."""
        model_type = model.origin if model.origin in self.model_types else next(iter(self.model_types))
        hf_activations = (hf_name for hf_name, name in self.activations.items() if name == model.activation)
        activation = next(hf_activations, model.activation)
        values = _described(model) | model.model_dump(include=_NOT_IN_THE_FUNCTION) | {"activation": activation}
        config: HfConfig = {
            "model_type": model_type,
            "architectures": [self.model_types[model_type] + self.heads[head]],
        }
        config |= self.fixed | {hf_key: values[key] for hf_key, key in self.keys.items()}
        config |= {f"{role}_token_id": ids.get(role) for role in _SOME_IDS}
        if head == "Seq2SeqLM":
            config |= {"decoder_start_token_id": ids.get(model.start_token), "is_encoder_decoder": True}
        return config

    def with_vocab_size(self, hf_config: HfConfig, size: int) -> HfConfig:
        """Return transformers' config with the size of the vocabulary."""
        return hf_config | {"vocab_size": size}

    def hf_tensors(self, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each of the model's tensors with its name, both as transformers has them.

        A fine-tuned model has lost what was kept, and gets zeros for the positions that are never used.
        """
        model = weights.model
        spare = dict(weights.spare())
        renamed = self.head_names(weights.task)
        for name in weights.names_with(**{key: True for key in _BIASES if key in self.folded}):
            hf_name = self.hf_name(model, name)
            values = self.written(weights, name)
            if hf_name in self._position_tables(model):
                values = np.concatenate([spare.pop(KEPT + hf_name, 0 * values[: self.skipped_positions]), values])
            yield renamed.get(hf_name, hf_name), values
        for name, values in spare.items():
            yield name.removeprefix(KEPT) if name.startswith(KEPT) else self.hf_name(model, name), values

    def head_names(self, task: TaskChoice) -> dict[str, str]:
        """Return, for each name from `hf_name` that this task's class does not use, the name that it does."""
        return {}

    def written(self, weights: Weights, name: str) -> np.ndarray:
        """Return the tensor `name` as transformers holds it. A bias that the model lacks is zeros."""
        return weights.bias(name.removesuffix(".bias")) if name.endswith(".bias") else weights[name]

    def mend(self, loaded: Any) -> str:
        """Correct any known fault in the model that the check has loaded, and return a note of it for the user."""
        return ""

    def hf_factors(self, weights: Weights) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return LoRA's pairs of factors, by transformers' name for the module that each changes."""
        names = (self.hf_name(weights.model, f"{name}.weight").removesuffix(".weight") for name in weights.factors())
        return dict(zip(names, weights.factors().values(), strict=True))

    def _is_folded(self, key: str, value: object) -> bool:
        """Return whether `written` works this value of a key of `model` into the weights."""
        if key not in self.folded:
            return False
        values = self.folded[key]
        return not values or value in values

    def _position_tables(self, model: ModelSpec) -> list[str]:
        """Return transformers' names for the learned tables of positions that begin with unused rows."""
        sides = [side for stack, side in SIDES.items() if self.skipped_positions and getattr(model, f"{stack}_layers")]
        return [self.hf_name(model, f"positions.{side}.weight") for side in sides]


def refusal(key: str, value: object, allowed: list) -> UserError:
    """Return the error for a config's value that cannot be imported. The caller puts the model's name before it."""
    return UserError(f"has {key}={shown(value)}, and only {' or '.join(map(shown, allowed))} can be imported")


def _start_token(hf_config: HfConfig) -> str:
    """Return the role of the token that a config's decoder starts from. Refuse one that is not a special token."""
    roles = {hf_config.get(f"{role}_token_id"): role for role in _SOME_IDS}
    start = hf_config.get("decoder_start_token_id")
    if start is None or start not in roles:
        raise refusal("decoder_start_token_id", start, [f"the {role}_token_id" for role in _SOME_IDS])
    return roles[start]


def _described(model: ModelSpec) -> HfConfig:
    """Return the settings that decide a model's outputs, with the sizes that default to others filled in."""
    sizes = {"d_k": model.key_size, "d_v": model.value_size, "kv_heads": model.key_heads, "norm_eps": model.epsilon}
    unused = () if model.experts else ("expert_every",)
    return model.model_dump(exclude={*_NOT_IN_THE_FUNCTION, *unused}) | sizes | _windows(model)


def _windows(model: ModelSpec) -> HfConfig:
    """Return the windows of each stack's layers, which `model.window` can say in several ways."""
    if not model.has_windows:
        return {}
    by_stack = {stack: [layer.window for layer in model.layers if layer.stack == stack] for stack in SIDES}
    return {"window": by_stack["decoder"] or by_stack["encoder"], "encoder_window": by_stack["encoder"] or None}


def head_of(task: TaskChoice, model: ModelSpec | None = None) -> str:
    """Return the name of the task's kind of head in transformers. A decoder alone has one kind for any task."""
    return "CausalLM" if model and model.for_task(task).is_prompted else task.cls.head().name


def task_with(head: str) -> str:
    """Return the name of the first built-in task that has this kind of head."""
    return next(name for name in TASKS.built_in if head_of(TaskChoice(name=name)) == head)


def families(name: str | None) -> list[Family]:
    """Return the one family that `--family` names, or else all that are built in."""
    return [FAMILIES.load(family)() for family in ([name] if name else FAMILIES.built_in)]
