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
    model_types: ClassVar[dict[str, str]]  # as config.json names each, and how the names of its classes begin
    heads: ClassVar[dict[str, str]] = {"Seq2SeqLM": "ForConditionalGeneration"}  # and how they end
    takes_any: ClassVar[bool] = False  # model that it can express, and not only one that was imported from it

    # The config. A model fits if its settings come back as they were from the family's config.
    settings: ClassVar[HfConfig] = {}  # ours, that every model of the family has
    keys: ClassVar[dict[str, str]] = {}  # their keys, and ours with the same value. Several of theirs must agree
    defaults: ClassVar[HfConfig] = {}  # of theirs
    fixed: ClassVar[HfConfig] = {}  # their keys that can be imported with one value only
    activations: ClassVar[dict[str, str]] = ACTIVATIONS
    folded: ClassVar[dict[str, list | None]] = {}  # values of ours, or any, that `written` works into the weights

    # The tensors. A module of ours has `*` for its stack or side and `#` for a number, and theirs `{stack}` and `{0}`.
    names: ClassVar[dict[str, str]] = {}
    prefix: ClassVar[str] = ""  # of the names, unless the model was saved without its head
    aliases: ClassVar[dict[str, tuple[str, ...]]] = {}
    derived: ClassVar[str] = r"position_ids$"  # finds those that are not weights
    is_transposed: ClassVar[bool] = False  # its layers' matrices are [inputs, outputs]
    skipped_positions: ClassVar[int] = 0  # rows at the start of their learned table
    spare: ClassVar[tuple[str, ...]] = ()  # parameters of ours that are stored if it has them, for other tasks

    # The tokenizer.
    specials: ClassVar[dict[str, str]] = {"pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>", "mask": "<mask>"}
    has_t5s_tokenizer: ClassVar[bool] = False

    def their_name(self, model: ModelSpec, name: str) -> str:
        """Of a tensor that `Weights` names. The table may list the tensor itself, or else its module."""
        stack = next((stack for stack, side in SIDES.items() if re.match(rf"(positions\.)?({stack}|{side})", name)), "")
        module, _, leaf = (numbered := re.sub(r"\d+", "#", name)).rpartition(".")
        for key, ending in ((numbered, ""), (module, f".{leaf}")):
            if theirs := self.names.get(key) or self.names.get(re.sub("encoder|decoder|source|target", "*", key)):
                return theirs.format(*re.findall(r"\d+", name), stack=stack) + ending
        raise UserError(f"{type(self).__name__} has no name for the tensor {name}")

    # Import

    def head(self, theirs: HfConfig) -> str:
        """A model that was saved without one is taken to have the first."""
        (architecture, *_), endings = theirs.get("architectures") or ["Model"], self.heads.items()
        found = next((head for head, ending in endings if architecture.endswith(ending)), None)
        if not found and not architecture.endswith(("Model", "ForPreTraining")):
            raise refusal("architectures", architecture, [f"*{ending}" for _, ending in endings])
        return found or next(iter(self.heads))

    def our_config(self, theirs: HfConfig) -> HfConfig:
        """The keys of `model`. `theirs` has its defaults filled in."""
        for key, value in self.fixed.items():
            if theirs.get(key, value) != value:
                raise refusal(key, theirs[key], [value])
        ours: HfConfig = {}
        for key, own in self.keys.items():
            if (value := theirs.get(key)) is None:
                raise UserError(f"has no {key}")
            if own == "activation" and not (value := self.activations.get(str(value))):
                raise refusal(key, theirs[key], list(self.activations))
            if ours.setdefault(own, value) != value:
                raise UserError(f"has {key}={value} beside another stack's {ours[own]}, and ours are alike in that")
        if "Seq2SeqLM" in self.heads and "start_token" not in self.settings:
            roles = {theirs.get(f"{role}_token_id"): role for role in _SOME_IDS}
            if (start := theirs.get("decoder_start_token_id")) is None or start not in roles:
                raise refusal("decoder_start_token_id", start, [f"the {role}_token_id" for role in _SOME_IDS])
            ours["start_token"] = roles[start]
        return self.settings | ours | {"origin": theirs["model_type"]}

    def completed(self, model: ModelSpec, tensors: Tensors) -> ModelSpec:
        """With what only the tensors show."""
        for name in self.aliases:
            for alias in tensors.unlike(name):
                raise refusal("tie_word_embeddings", f"false ({alias} is not {name})", [True])
        return model

    def read(self, tensors: Tensors, model: ModelSpec, name: str) -> np.ndarray:
        values = tensors[self.their_name(model, name)]
        return values[self.skipped_positions :] if re.fullmatch(r"positions\.\w+\.weight", name) else values

    def kept(self, tensors: Tensors, model: ModelSpec) -> Iterator[tuple[str, np.ndarray]]:
        """What is stored beside the model's parameters, once those are read."""
        for name in (name for name in self.spare if self.their_name(model, name) in tensors.unread):
            yield name, self.read(tensors, model, name)
        for name in self._position_tables(model):
            yield KEPT + name, tensors[name][: self.skipped_positions]
        yield from ((KEPT + name, tensors[name]) for name in tensors.unread if not re.search(self.derived, name))

    def frames(self, bundle: Bundle, generation: HfConfig) -> HfConfig:
        """Its tokenizer's conventions: the tokens `before` and `after` a sentence, and any `languages`."""
        return {}

    # Export

    def misfits(self, model: ModelSpec, head: str) -> list[str]:
        """What it cannot express."""
        if head not in self.heads or (model.labels and model.decoder_layers):
            return ["its task"]
        theirs = self.defaults | self.their_config(model, head, _SOME_IDS)
        try:
            back = _described(validate(ModelSpec, self.our_config(theirs), "it"))
        except UserError as error:
            return [f"its config there {error}"]
        return [
            f"model.{key}={shown(value)} (it takes {shown(back.get(key))})"
            for key, value in _described(model).items()
            if value != back.get(key) and value not in (self.folded.get(key, []) or [value] * (key in self.folded))
        ]

    def their_config(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        """`ids` are theirs, of the special tokens by role."""
        model_type = model.origin if model.origin in self.model_types else next(iter(self.model_types))
        activation = next(
            (theirs for theirs, ours in self.activations.items() if ours == model.activation), model.activation
        )
        ours = _described(model) | model.model_dump(include=_NOT_IN_THE_FUNCTION) | {"activation": activation}
        config: HfConfig = {
            "model_type": model_type,
            "architectures": [self.model_types[model_type] + self.heads[head]],
        }
        config |= self.fixed | {key: ours[own] for key, own in self.keys.items()}
        config |= {f"{role}_token_id": ids.get(role) for role in _SOME_IDS}
        start = {"decoder_start_token_id": ids.get(model.start_token), "is_encoder_decoder": True}
        return config | (start if head == "Seq2SeqLM" else {})

    def their_tensors(self, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
        """A fine-tuned model has lost what was kept, and gets zeros for the positions that are never used."""
        model, spare, renamed = weights.model, dict(weights.spare()), self.head_names(weights.task)
        for name in weights.names_with(**{key: True for key in _BIASES if key in self.folded}):
            theirs, values = self.their_name(model, name), self.written(weights, name)
            if theirs in self._position_tables(model):
                values = np.concatenate([spare.pop(KEPT + theirs, 0 * values[: self.skipped_positions]), values])
            yield renamed.get(theirs, theirs), values
        for name, values in spare.items():
            yield name.removeprefix(KEPT) if name.startswith(KEPT) else self.their_name(model, name), values

    def head_names(self, task: TaskChoice) -> dict[str, str]:
        """For any of `their_name`'s that this task's class has under another."""
        return {}

    def written(self, weights: Weights, name: str) -> np.ndarray:
        return weights.bias(name.removesuffix(".bias")) if name.endswith(".bias") else weights[name]

    def mend(self, loaded: Any) -> str:
        """Correct a known fault of its class, as the check has loaded that, and say so."""
        return ""

    def their_factors(self, weights: Weights) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """LoRA's, by their module."""
        names = (self.their_name(weights.model, f"{name}.weight").removesuffix(".weight") for name in weights.factors())
        return dict(zip(names, weights.factors().values(), strict=True))

    def _position_tables(self, model: ModelSpec) -> list[str]:
        sides = [side for stack, side in SIDES.items() if self.skipped_positions and getattr(model, f"{stack}_layers")]
        return [self.their_name(model, f"positions.{side}.weight") for side in sides]


def refusal(key: str, value: object, allowed: list) -> UserError:
    return UserError(f"has {key}={shown(value)}, and only {' or '.join(map(shown, allowed))} can be imported")


def _described(model: ModelSpec) -> HfConfig:
    sizes = {"d_k": model.key_size, "d_v": model.value_size, "kv_heads": model.key_heads, "norm_eps": model.epsilon}
    unused = () if model.experts else ("expert_every",)
    return model.model_dump(exclude={*_NOT_IN_THE_FUNCTION, *unused}) | sizes


def head_of(task: TaskChoice) -> str:
    """Return the name of the task's kind of head in transformers."""
    return task.cls.head().name


def task_with(head: str) -> str:
    return next(name for name in TASKS.built_in if head_of(TaskChoice(name=name)) == head)


def families(name: str | None) -> list[Family]:
    """The one that `--family` names, or else all that are built in."""
    return [FAMILIES.load(each)() for each in ([name] if name else FAMILIES.built_in)]
