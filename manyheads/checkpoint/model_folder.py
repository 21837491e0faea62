"""A model folder: weights, the model's config and its tokenizer. Every checkpoint is one too."""

import difflib
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationInfo, field_validator

from manyheads.checkpoint.adapters import Merged
from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import WEIGHTS, TensorReader
from manyheads.config.choice import TaskChoice, TokenizerChoice
from manyheads.config.decode import DecodeConfig
from manyheads.config.model import LoraConfig
from manyheads.config.reading import validate
from manyheads.config.resolved import ModelSpec
from manyheads.config.train import Precision
from manyheads.data.corpora.languages import code_for, codes_for, language_code
from manyheads.data.tokenizers.base import TOKENIZER_FILE, Tokenizer, with_prefix
from manyheads.derived import MadeFrom
from manyheads.errors import Damaged, UserError
from manyheads.files import Record, check_file, sha256_of_json, sync
from manyheads.wording import shortened, some_lines

log = logging.getLogger(__name__)

MODEL_FILE = "model.json"
_LIKE_A_TAG = 0.7  # by difflib's ratio
_LONGEST_PART = 128  # tokens, for a model whose training lengths are not known


Languages = tuple[str | None, str | None]  # of the source and the target


class DecodingRequest(NamedTuple):
    """How to decode some text."""

    decode: DecodeConfig
    prefix: str | None
    languages: Languages


class ModelCard(Record):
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
    tags: list[str] = []  # set if every training source had one of them
    steps: list[int]  # of the checkpoints that these weights are the mean of
    trained_to: int  # the last step that the run had saved when they were written
    precision: Precision | None = None  # that it was trained in. Up to format 2, only a checkpoint's progress says
    longest: int | None = None  # of its training examples, in tokens
    made_from: MadeFrom = {}  # of an average: the fingerprints of its checkpoints and of the run's newest, by step

    @field_validator("model")
    @classmethod
    def _knows_its_input(cls, model: ModelSpec, card: ValidationInfo) -> ModelSpec:
        return model.model_copy(update={"two_texts": card.data.get("task", TaskChoice()).cls.inputs > 1})

    def check_task(self, task: TaskChoice, path: Path) -> None:
        if task.name != self.task.name:
            raise UserError(f"{path} is a model for {self.task}, and not for task={task}")

    def write_with_tokenizer(self, folder: Path, tokenizer: bytes) -> None:
        (folder / TOKENIZER_FILE).write_bytes(tokenizer)
        check_file(folder / TOKENIZER_FILE, self.tokenizer_sha256)
        sync(folder / TOKENIZER_FILE)
        self.write(folder / MODEL_FILE)


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.card = ModelCard.read(path / MODEL_FILE)
        self.tokenizer_file = path / TOKENIZER_FILE
        check_file(self.tokenizer_file, self.card.tokenizer_sha256)
        self.weights = TensorReader(path, WEIGHTS)

    @property
    def fingerprint(self) -> str:
        """It changes with the weights and the tokenizer, and not with their place."""
        return sha256_of_json([self.weights.fingerprint, self.card.tokenizer_sha256])

    @property
    def precision(self) -> Precision:
        """That which it was trained in. Where nothing says, it is fp32, which is right for any model."""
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

    @cached_property
    def tags(self) -> list[str]:
        """Those that it was trained with, or has a piece for."""
        return sorted({*self.card.tags, *self.tokenizer().tags})

    @cached_property
    def languages(self) -> list[str]:
        return self.tokenizer().languages

    def tokenizer(self) -> Tokenizer:
        return self.card.tokenizer.build(self.tokenizer_file, self.card.task.cls.keeps_spacing)

    def decoding(self, settings: dict[str, Any]) -> DecodingRequest:
        """The model's own way, as `settings` change it: `prefix`, `source_lang`, `target_lang` and `decode`'s keys."""
        changes = dict(settings)
        if (prefix := changes.pop("prefix", self.card.prefix)) != self.card.prefix:
            self.check_prefix(prefix or "", "the prefix")
        source, target = changes.pop("source_lang", None), changes.pop("target_lang", None)
        own_target = language_code(self.card.target_lang or "")  # needs no tag, if some of its corpora had none
        if self.languages:
            for lang in filter(None, (source, target)):
                code_for(lang, self.languages, "language")
        elif target and self.tags and (self.card.tags or language_code(target) != own_target):
            prefix = with_prefix(prefix, code_for(target, self.tags, "tag"))
        else:
            for verb, lang, own in (("from", source, self.card.source_lang), ("to", target, self.card.target_lang)):
                if lang and language_code(lang) != language_code(own or ""):
                    known = f"translates {verb} {own} only" if own else "names no languages: try a prefix"
                    raise UserError(f"cannot translate {verb} {lang}, since {self.path} {known}")
        decode = validate(DecodeConfig, self.card.decode.model_dump() | changes, "decoding")
        return DecodingRequest(decode, prefix, (source or self.card.source_lang, target or self.card.target_lang))

    def sentence_language(self, request: DecodingRequest) -> str | None:
        """The language to find sentences by. One that does not translate, such as a summariser, gets whole lines."""
        if not self.card.task.cls.splits_sentences:
            return None
        source, target = (lang and language_code(lang) for lang in request.languages)
        if instruction := re.match(r"translate (\w+) to", request.prefix or ""):  # T5's
            return language_code(instruction[1])
        return (source or "en") if source != target or self.card.tags else None

    def check_prefix(self, prefix: str, origin: str) -> None:
        """Refuse one that misspells a tag, or has none where the model needs one."""
        if not (words := prefix.split()) or self._has_tag(prefix):
            return
        if self.card.tags or difflib.get_close_matches(
            words[-1].lower(), [*map(str.lower, self.tags)], cutoff=_LIKE_A_TAG
        ):
            raise UserError(f"{origin} {prefix!r} has none of this model's tags, which are {', '.join(self.tags)}")

    def longest_part(self, request: DecodingRequest) -> int | None:
        """Return the most tokens in a part of a source that is too long. None if it does not translate, and so cuts."""
        if not self.sentence_language(request):
            return None
        return self.card.longest or self.card.max_length or _LONGEST_PART

    def with_own_tag(self, lines: Iterable[str], prefix: str | None) -> list[str]:
        """Give each line that lacks a tag the model's only one, or else that of its own target language."""
        tags = self.card.tags
        if len(tags) > 1:
            tags = codes_for(self.card.target_lang, tags) if self.card.target_lang else []
        if len(tags) != 1 or self._has_tag(prefix or ""):
            return list(lines)
        return [
            line if self._has_tag(line) or self._misspells_a_tag(line) else with_prefix(tags[0], line) for line in lines
        ]

    def _misspells_a_tag(self, line: str) -> bool:
        start = line.lstrip().lower()
        return any(
            start[:1] == tag[0] and difflib.SequenceMatcher(None, start[: len(tag)], tag.lower()).ratio() >= _LIKE_A_TAG
            for tag in self.card.tags
        )

    def sources(self, lines: Iterable[str], prefix: str | None, first_line: int = 1) -> list[str]:
        """The lines with their prefix. Each may bring its own tag."""
        sources = [with_prefix(prefix, line) for line in self.with_own_tag(lines, prefix)]
        checked = enumerate(sources) if self.card.tags else ()
        if bad := {n: repr(shortened(text)) for n, text in checked if text.strip() and not self._has_tag(text)}:
            log.warning(
                "This model was trained with a tag before each source, and there is none in %s: "
                "give one as the prefix (%s)",
                *(some_lines(bad, len(sources), first_line), ", ".join(self.card.tags)),
            )
        return sources

    def _has_tag(self, text: str) -> bool:
        return not set(text.split()).isdisjoint(self.tags)

    @classmethod
    def find(cls, path: Path) -> "ModelFolder":
        """A model folder, a checkpoint, or a run folder: its average, unless training has gone on since."""
        if (path / MODEL_FILE).exists():
            return cls(path)
        run = RunFolder(path)
        newest = run.last_step()
        if (run / "model" / MODEL_FILE).exists() and not (averaged := cls(run / "model")).is_outdated_in(run):
            return averaged
        if not newest:
            raise UserError(f"{path} is not a model folder, a checkpoint, or a run folder with a checkpoint")
        return cls(run.checkpoint(newest))


def fingerprint_at(path: Path) -> str | None:
    """Return the fingerprint of the model that `path` names now, or None if there is none that can be read."""
    with suppress(UserError):
        return ModelFolder.find(path).fingerprint
    return None
