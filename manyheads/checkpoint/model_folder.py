"""A model folder: weights, the model's config and its tokenizer. Every checkpoint is one too."""

import difflib
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ValidationInfo, field_validator

from manyheads.checkpoint.adapters import Merged
from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import WEIGHTS, TensorReader
from manyheads.config.choice import TaskChoice, TokenizerChoice
from manyheads.config.data import ContextSides
from manyheads.config.decode import DecodeConfig
from manyheads.config.model import LoraConfig
from manyheads.config.prompts import names_in
from manyheads.config.reading import validate
from manyheads.config.resolved import ModelSpec
from manyheads.config.train import Precision
from manyheads.data.context import Context
from manyheads.data.corpora.languages import code_for, codes_for, language_code
from manyheads.data.tokenizers.base import TOKENIZER_FILE, Tokenizer, with_prefix
from manyheads.derived import MadeFrom
from manyheads.errors import Damaged, UserError
from manyheads.files import Record, check_file, sha256_of_json, sync
from manyheads.wording import shortened, some_lines

log = logging.getLogger(__name__)

MODEL_FILE = "model.json"
DESCRIPTION_FOLDER = "manyheads"  # of an export to CTranslate2, with the card and the tokenizer by which it is run
_LIKE_A_TAG = 0.7  # by difflib's ratio
_LONGEST_PART = 128  # tokens, for a model whose training lengths are not known


Languages = tuple[str | None, str | None]  # of the source and the target


class DecodingRequest(NamedTuple):
    """The settings, the prefix and the languages with which some text is to be decoded."""

    decode: DecodeConfig
    prefix: str | None
    languages: Languages

    @property
    def languages_of_text(self) -> Languages:
        """The languages of the source and the target. T5 has them in its prefix, and not in its card."""
        instruction = re.match(r"translate (\w+) to (\w+)", self.prefix or "")
        return (language_code(instruction[1]), language_code(instruction[2])) if instruction else self.languages


class ModelCard(Record):
    """The content of `model.json`: all that is needed, besides the weights and the tokenizer, to use a model."""

    task: TaskChoice = TaskChoice()
    tokenizer: TokenizerChoice = TokenizerChoice()
    labels: list[str] = []  # of the outputs, unless they are the tokenizer's pieces
    max_length: int | None = None  # of its training examples
    model: ModelSpec
    lora: LoraConfig | None = None  # if the weights include adapters
    decode: DecodeConfig
    vocab_size: int
    tokenizer_sha256: str
    added_characters: int = 0  # by the fine-tuning that made it
    source_lang: str | None
    target_lang: str | None
    prefix: str | None = None  # goes before every source
    prompt: str | None = None  # that each source goes into, as `data.prompt` and `data.chat` say
    chat: bool | Literal["auto"] = "auto"
    tags: list[str] = []  # set if every training source had one of them
    marks_terms: bool = False  # whether it was trained with terms marked after some sources
    context: int = 0  # the tokens of earlier sentences that a source may carry
    context_sides: ContextSides = "both"
    steps: list[int]  # of the checkpoints that these weights are the mean of
    trained_to: int  # the last step that the run had saved when they were written
    precision: Precision | None = None  # that it was trained in. Up to format 2, only a checkpoint's progress says
    longest: int | None = None  # of its training examples, in tokens
    made_from: MadeFrom = {}  # of an average: the fingerprints of its checkpoints and of the run's newest, by step

    @field_validator("model")
    @classmethod
    def _knows_its_input(cls, model: ModelSpec, card: ValidationInfo) -> ModelSpec:
        """Tell the model what follows from the card's task."""
        return model.for_task(card.data.get("task", TaskChoice()))

    @property
    def carried(self) -> Context:
        """The context that a source carries."""
        return Context(self.context, self.context_sides)

    def check_task(self, task: TaskChoice, path: Path) -> None:
        """Refuse a task other than this model's. `path` is for the message."""
        if task.name != self.task.name:
            raise UserError(f"{path} is a model for {self.task}, and not for task={task}")

    def write_with_tokenizer(self, folder: Path, tokenizer: bytes) -> None:
        """Write the tokenizer's file into `folder`, check its hash, and then write the card."""
        (folder / TOKENIZER_FILE).write_bytes(tokenizer)
        check_file(folder / TOKENIZER_FILE, self.tokenizer_sha256)
        sync(folder / TOKENIZER_FILE)
        self.write(folder / MODEL_FILE)


class ModelDescription:
    """A folder's card and tokenizer, which say all about a model but its weights. Opening checks them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.card = ModelCard.read(path / MODEL_FILE)
        self.tokenizer_file = path / TOKENIZER_FILE
        check_file(self.tokenizer_file, self.card.tokenizer_sha256)

    @cached_property
    def tags(self) -> list[str]:
        """The tags that the model was trained with, or that its tokenizer has a piece for."""
        return sorted({*self.card.tags, *self.tokenizer().tags})

    @cached_property
    def languages(self) -> list[str]:
        """The language codes that the tokenizer has, as that of a multilingual import does."""
        return self.tokenizer().languages

    def tokenizer(self) -> Tokenizer:
        """Load the model's tokenizer from its file."""
        return self.card.tokenizer.build(self.tokenizer_file, self.card.task.cls.keeps_spacing)

    def decoding(self, settings: dict[str, Any]) -> DecodingRequest:
        """Return the model's own way to decode, as `settings` change it. Refuse a language that it cannot serve.

        The settings may be `prefix`, `source_lang`, `target_lang` and the keys of `decode`.
        """
        changes = dict(settings)
        prefix = changes.pop("prefix", self.card.prefix)
        if prefix != self.card.prefix:
            self.check_prefix(prefix or "", "the prefix")
        source = changes.pop("source_lang", None)
        target = changes.pop("target_lang", None)
        own_target = language_code(self.card.target_lang or "")  # needs no tag, if some of its corpora had none
        if self.languages:
            for lang in filter(None, (source, target)):
                code_for(lang, self.languages, "language")
        elif target and self.tags and (self.card.tags or language_code(target) != own_target):
            prefix = with_prefix(prefix, code_for(target, self.tags, "tag"))
        else:
            self._check_language("from", source, self.card.source_lang, "source_language")
            self._check_language("to", target, self.card.target_lang, "target_language")
        decode = validate(DecodeConfig, self.card.decode.model_dump() | changes, "decoding")
        return DecodingRequest(decode, prefix, (source or self.card.source_lang, target or self.card.target_lang))

    def _check_language(self, direction: str, asked: str | None, trained: str | None, in_prompt: str) -> None:
        """Refuse a language other than the one that the model was trained to translate "from" or "to".

        A language model whose prompt names the language may be asked for any.
        """
        if in_prompt in names_in(self.card.prompt or ""):
            return
        if asked and language_code(asked) != language_code(trained or ""):
            known = f"translates {direction} {trained} only" if trained else "names no languages: try a prefix"
            raise UserError(f"cannot translate {direction} {asked}, since {self.path} {known}")

    def sentence_language(self, request: DecodingRequest) -> str | None:
        """Return the language by whose rules a source is split into sentences.

        It is None for a model that does not translate, such as a summariser, which gets whole lines.
        """
        if not self.card.task.cls.splits_sentences:
            return None
        source, target = (lang and language_code(lang) for lang in request.languages_of_text)
        return (source or "en") if source != target or self.card.tags else None

    def check_prefix(self, prefix: str, origin: str) -> None:
        """Refuse a prefix that misspells a tag, or has none where the model needs one. `origin` names it."""
        words = prefix.split()
        if not words or self._has_tag(prefix):
            return
        lowered_tags = [tag.lower() for tag in self.tags]
        if self.card.tags or difflib.get_close_matches(words[-1].lower(), lowered_tags, cutoff=_LIKE_A_TAG):
            raise UserError(f"{origin} {prefix!r} has none of this model's tags, which are {', '.join(self.tags)}")

    def longest_part(self, request: DecodingRequest) -> int | None:
        """Return the most tokens in a part of a source that is too long. None if it does not translate, and so cuts."""
        if not self.sentence_language(request):
            return None
        if self.card.context:  # its longest example had more than a sentence
            return self.card.max_length
        return self.card.longest or self.card.max_length or _LONGEST_PART

    def with_own_tag(self, lines: Iterable[str], prefix: str | None) -> list[str]:
        """Return the lines, with the model's default tag before each that has none, unless the prefix has one.

        The default is the model's only tag, or else that of its own target language.
        """
        tags = self.card.tags
        if len(tags) > 1:
            tags = codes_for(self.card.target_lang, tags) if self.card.target_lang else []
        if len(tags) != 1 or self._has_tag(prefix or ""):
            return list(lines)
        return [
            line if self._has_tag(line) or self._misspells_a_tag(line) else with_prefix(tags[0], line) for line in lines
        ]

    def whole_prefix(self, prefix: str | None) -> str:
        """Return all that goes before each sentence of a document: the prefix, and the default tag if one is needed."""
        (source,) = self.sources(["text"], prefix)
        return source.removesuffix("text").strip()

    def _misspells_a_tag(self, line: str) -> bool:
        """Return whether the line begins with something much like one of the tags of training."""
        start = line.lstrip().lower()
        return any(
            start[:1] == tag[0] and difflib.SequenceMatcher(None, start[: len(tag)], tag.lower()).ratio() >= _LIKE_A_TAG
            for tag in self.card.tags
        )

    def sources(self, lines: Iterable[str], prefix: str | None, first_line: int = 1) -> list[str]:
        """Return the lines with their prefix, and warn of any that lack a needed tag. Each may bring its own."""
        sources = [with_prefix(prefix, line) for line in self.with_own_tag(lines, prefix)]
        if not self.card.tags:
            return sources
        untagged = {
            n: repr(shortened(text)) for n, text in enumerate(sources) if text.strip() and not self._has_tag(text)
        }
        if untagged:
            log.warning(
                "This model was trained with a tag before each source, and there is none in %s: "
                "give one as the prefix (%s)",
                some_lines(untagged, len(sources), first_line),
                ", ".join(self.card.tags),
            )
        return sources

    def _has_tag(self, text: str) -> bool:
        return not set(text.split()).isdisjoint(self.tags)


class ModelFolder(ModelDescription):
    """A stored model, open for reading. Opening checks the index of its weights, but not their files."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.weights = TensorReader(path, WEIGHTS)

    @property
    def fingerprint(self) -> str:
        """A hash that changes with the weights and the tokenizer, and not with their place."""
        return sha256_of_json([self.weights.fingerprint, self.card.tokenizer_sha256])

    @property
    def precision(self) -> Precision:
        """The precision that the model was trained in. Where nothing says, fp32, which is right for any model."""
        if self.card.precision:
            return self.card.precision
        for checkpoint in (self.path, RunFolder(self.path.parent).checkpoint(self.card.trained_to)):
            with suppress(Damaged):
                return Progress.of(checkpoint).precision
        return "fp32"

    def is_outdated_in(self, run: RunFolder) -> bool:
        """Return whether the run has trained on since this average was made, or has trained its last step again."""
        newest = run.last_step()
        if newest != self.card.trained_to or str(newest) not in self.card.made_from:
            return newest > self.card.trained_to
        with suppress(Damaged):
            return TensorReader(run.checkpoint(newest), WEIGHTS).fingerprint != self.card.made_from[str(newest)]
        return False

    @cached_property
    def merged(self) -> TensorReader | Merged:
        """The weights, with any adapters added to their matrices."""
        return Merged(self.weights, self.card.model, self.card.lora) if self.card.lora else self.weights

    @classmethod
    def find(cls, path: Path) -> "ModelFolder":
        """Open the model that `path` names: a model folder, a checkpoint, or a run folder.

        A run folder gives its average, or its newest checkpoint if it has no average or has trained on since.
        """
        if (path / MODEL_FILE).exists():
            return cls(path)
        run = RunFolder(path)
        newest = run.last_step()
        if (run / "model" / MODEL_FILE).exists():
            averaged = cls(run / "model")
            if not averaged.is_outdated_in(run):
                return averaged
        if not newest:
            raise UserError(f"{path} is not a model folder, a checkpoint, or a run folder with a checkpoint")
        return cls(run.checkpoint(newest))


def fingerprint_at(path: Path) -> str | None:
    """Return the fingerprint of the model that `path` names now, or None if there is none that can be read."""
    with suppress(UserError):
        return ModelFolder.find(path).fingerprint
    return None
