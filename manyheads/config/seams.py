"""The parts of a run that can be replaced, each with its interface and its table of built-in names.

Any class of the interface can also be named as `package.module:Name`. Finding such a name never imports anything:
only `import_module` does, for the user's config or `--import`. So a model folder cannot make code run.
"""

import importlib
import logging
import re
import sys
import traceback
from contextlib import suppress
from inspect import getsource, isfunction
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import cloudpickle

from manyheads.errors import UserError

log = logging.getLogger(__name__)

USER_CLASSES: dict[str, Any] = {}  # by name, for new processes: those of a notebook cannot be imported there


class Seam(NamedTuple):
    """A place where a config chooses a class: its key, the class's interface and the built-in names."""

    key: str  # in the config
    interface: str
    built_in: dict[str, str]
    of_function: str = ""  # what makes a class of a user's function, where one may stand for a class

    def find(self, name: str) -> Any:
        """Return the class of this name. A user's class must have been imported already."""
        if name in self.built_in:
            return resolve_name(f"manyheads.{self.built_in[name]}")
        if not (module := module_of(name)):
            raise UserError(f"{self.key}={name} must be one of {', '.join(self.built_in)}, or package.module:Name")
        attribute = name.partition(":")[2]
        found = getattr(sys.modules.get(module), "__dict__", {}).get(attribute) or USER_CLASSES.get(name)
        if found is None and module in sys.modules:
            raise UserError(f"{self.key}={name}: the module {module} has no class {attribute}")
        if found is None:
            raise UserError(
                f"this model has {self.key}={name}, and a model folder may not import code. If you trust that module, "
                f"add --import {module} to the command or `imports: [{module}]` to the config, or import it in Python"
            )
        if self.of_function and isfunction(found):
            USER_CLASSES[name] = found
            return resolve_name(f"manyheads.{self.of_function}")(found)
        interface = resolve_name(f"manyheads.{self.interface}")
        if not (isinstance(found, type) and issubclass(found, interface)):
            raise UserError(f"{self.key}={name} must be a subclass of manyheads.{interface.__name__}")
        USER_CLASSES[name] = found
        return found

    def load(self, name: str) -> Any:
        """Return the class of a name that the user gave on the command line, and import its module if need be."""
        if module := module_of(name):
            import_module(module)
        return self.find(name)


ATTENTIONS = Seam(
    "model.attention",
    "model.attention.base:Attention",
    {
        "multi_head": "model.attention.multi_head:MultiHeadAttention",
        "linformer": "model.attention.linformer:Linformer",
        "performer": "model.attention.performer:Performer",
        "reformer": "model.attention.reformer:Reformer",
    },
)
FEED_FORWARDS = Seam(
    "model.feed_forward",
    "model.feed_forward.base:FeedForward",
    {"dense": "model.feed_forward.dense:Dense", "experts": "model.feed_forward.experts:Experts"},
)
POSITIONS = Seam(
    "model.positions",
    "model.positions.base:Positions",
    {
        "sinusoidal": "model.positions.sinusoidal:Sinusoidal",
        "learned": "model.positions.learned:Learned",
        "rotary": "model.positions.rotary:Rotary",
        "relative": "model.positions.relative:RelativeBias",
        "words": "model.positions.words:WordPositions",  # beside one of the others, by `model.word_positions`
    },
)
LAYERS = Seam(  # chosen by `model.reversible`
    "model.reversible",
    "model.layers:Layer",
    {"residual": "model.layers:Layer", "reversible": "model.reversible:ReversibleLayer"},
)
LOSSES = Seam(
    "train.loss",
    "model.losses.base:Loss",
    {
        "cross_entropy": "model.losses.base:CrossEntropy",
        "span": "model.losses.span:SpanLoss",
        "r_drop": "model.losses.r_drop:RDrop",
        "distillation": "training.distillation:Distillation",
        "dpo": "model.losses.preferences:Dpo",
        "cpo": "model.losses.preferences:Cpo",
        "grpo": "training.grpo:Grpo",
    },
)
OPTIMIZERS = Seam(
    "optimizer",
    "optim.base:Optimizer",
    {
        "adamw": "optim.adamw:AdamW",
        "muon": "optim.muon:Muon",
        "schedule_free": "optim.schedule_free:ScheduleFree",
        "adafactor": "optim.adafactor:Adafactor",
    },
)
TASKS = Seam(
    "task",
    "tasks.base:Task",
    {
        "translation": "tasks.translation:TranslationTask",
        "language_modeling": "tasks.language_modeling:LanguageModeling",
        "masked_language_modeling": "tasks.masked_language_modeling:MaskedLanguageModeling",
        "classification": "tasks.classification:Classification",
        "pair_classification": "tasks.pair_classification:PairClassification",
        "question_answering": "tasks.question_answering:QuestionAnswering",
        "summarisation": "tasks.summarisation:Summarisation",
        "instruction": "tasks.instruction:Instruction",
        "tagging": "tasks.tagging:Tagging",
        "parsing": "tasks.parsing.task:Parsing",
    },
)
METRICS = Seam(
    "score.metrics",
    "metrics.base:Metric",
    {
        "bleu": "metrics.bleu:Bleu",
        "chrf": "metrics.bleu:Chrf",
        "ter": "metrics.bleu:Ter",
        "tokenised_bleu": "metrics.tokenised:TokenisedBleu",
        "comet": "metrics.comet:Comet",
        "wrong_language": "metrics.language:WrongLanguage",
        "rouge": "metrics.rouge:Rouge",
        "squad": "metrics.squad:Squad",
        "diversity": "metrics.diversity:Diversity",
        "labels": "metrics.labels:LabelScores",
        "tags": "metrics.labels:TagScores",
        "brackets": "metrics.brackets:BracketScores",
    },
)
REWARDS = METRICS._replace(key="train.loss.rewards", of_function="metrics.rewards:metric_of")
TOKENIZERS = Seam(
    "data.vocab_type",
    "data.tokenizers.base:Tokenizer",
    {
        "bpe": "data.tokenizers.sentence_piece:Bpe",
        "unigram": "data.tokenizers.sentence_piece:Unigram",
        "huggingface": "data.tokenizers.hugging_face:HuggingFace",
    },
)
CALLBACKS = Seam(
    "train.callbacks",
    "training.callbacks.base:Callback",
    {
        "sparsity": "training.callbacks.sparsity:Sparsity",
        "progress": "training.callbacks.progress_bar:ProgressBar",
        "trackers": "training.callbacks.tracking:Tracking",
        "profiler": "training.callbacks.profiler:Profiler",
    },
)
FAMILIES = Seam(  # chosen by `import` and `export`, and not by a config
    "--family",
    "interop.families.base:Family",
    {
        "t5": "interop.families.t5:T5",
        "marian": "interop.families.marian:Marian",
        "pegasus": "interop.families.marian:Pegasus",
        "blenderbot": "interop.families.marian:Blenderbot",
        "m2m_100": "interop.families.m2m_100:M2M100",
        "nllb_moe": "interop.families.m2m_100:NllbMoe",
        "bart": "interop.families.bart:Bart",
        "mbart": "interop.families.bart:MBart",
        "bert": "interop.families.bert:Bert",
        "roberta": "interop.families.bert:Roberta",
        "distilbert": "interop.families.distilbert:DistilBert",
        "gpt2": "interop.families.gpt2:Gpt2",
        "llama": "interop.families.llama:Llama",
        "mistral": "interop.families.mistral:Mistral",
        "qwen2": "interop.families.qwen:Qwen2",
        "qwen3": "interop.families.qwen:Qwen3",
        "gemma2": "interop.families.gemma:Gemma2",
        "gemma3": "interop.families.gemma:Gemma3",
        "t5gemma": "interop.families.t5gemma:T5Gemma",
        "remote_code": "interop.families.remote_code:RemoteCode",  # last, as it fits any model
    },
)
IN_CONFIG = {
    seam.key: seam
    for seam in (ATTENTIONS, FEED_FORWARDS, POSITIONS, LOSSES, OPTIMIZERS, TASKS, METRICS, TOKENIZERS, CALLBACKS)
}


def module_of(name: object) -> str | None:
    """Return the module of a name such as `package.module:Name`, or None for any other name."""
    found = re.fullmatch(r"(\w[\w.]*):[\w.<>]+", str(name))
    return found[1] if found else None


def code_of(name: str) -> str:
    """Return the source of a user's class or function that lies in a module's file, or else an empty string."""
    if name in USER_CLASSES and module_of(name) != "__main__":
        with suppress(OSError, TypeError):
            return getsource(USER_CLASSES[name])
    return ""


def name_of(cls: Any) -> str:
    """Return the name by which a config refers to a class or a function given from Python, and remember it."""
    name = f"{cls.__module__}:{cls.__qualname__}"
    while "<locals>" in name and USER_CLASSES.get(name, cls) is not cls:  # one function may make several
        name += "_"
    USER_CLASSES[name] = cls
    return name


def pack_user_classes() -> dict[str, bytes]:
    """Return the user's classes as bytes, for a process that this one starts.

    A class that can be imported goes by its name, and any other as its code.
    """
    packed = {}
    for name, cls in list(USER_CLASSES.items()):
        try:
            packed[name] = cloudpickle.dumps(cls)
        except Exception as error:  # it may be from an earlier call, and not needed now
            del USER_CLASSES[name]
            log.warning("%s cannot be sent to another process, so put it in a module to use it: %s", name, error)
    return packed


def unpack_user_classes(packed: dict[str, bytes]) -> None:
    """Make the classes that `pack_user_classes` gave known in this process."""
    for name, content in packed.items():
        _search_working_directory()
        with suppress(ImportError, AttributeError):  # as above
            USER_CLASSES[name] = cloudpickle.loads(content)


def import_module(module: str) -> None:
    """Import a module that the user has named, and turn any failure into a `UserError`."""
    try:
        _search_working_directory()
        importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise UserError(
                f"there is no module {module}: install it, add its folder to PYTHONPATH, or run from that folder"
            ) from None
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if place.filename.startswith("<") else f" in {place.filename}, line {place.lineno}"
        raise UserError(f"importing {module} failed{where}: {type(error).__name__}: {error}") from None


def _search_working_directory() -> None:
    """Add the working directory to Python's path: last, so that it hides no installed package."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
