"""Translating lines of real text: a sentence at a time, and once more for each that has come out wrong."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Self

from manyheads.checkpoint.model_folder import DecodingRequest, ModelFolder
from manyheads.config.decode import DecodeConfig
from manyheads.decoding.ensemble import Ensemble
from manyheads.decoding.parts import joined
from manyheads.documents.glossary import Glossary
from manyheads.documents.markup import Sentence, sentences_of
from manyheads.errors import UserError

_LOOP = re.compile(r"(\S.{1,79}?)\1{3}")  # some characters four times running
_BANNED_REPEAT = 3  # tokens, in the second try at a sentence that looped


@dataclass
class _Job:
    line: int
    prefix: str
    sentence: Sentence
    translation: str = ""


@dataclass(frozen=True)
class RealText:
    model: Ensemble
    decode: DecodeConfig
    lang: str  # of the source
    glossary: Glossary

    @classmethod
    def of(
        cls, folder: ModelFolder, model: Ensemble, request: DecodingRequest, as_is: bool, glossary: Glossary
    ) -> Self | None:
        """None where lines are taken as they are."""
        lang = None if as_is else folder.sentence_language(request)
        if glossary and not lang:
            raise UserError("a glossary is for a model that translates, and not for --as-is or an n-best list")
        return cls(model, request.decode, lang, glossary) if lang else None

    def translate(self, lines: Sequence[str], prefix: str | None, first_line: int = 1) -> list[str]:
        tags = {*self.model.tokenizer.tags}
        jobs, own_tokens = [], tags | {*self.model.tokenizer.added_tokens}
        for number, line in enumerate(lines):
            leading = list(takewhile(tags.__contains__, line.split()))  # a line's own tag is for all its sentences
            text, before = line.split(None, len(leading))[len(leading) :], " ".join(filter(None, [prefix, *leading]))
            jobs += [_Job(number, before, each) for rest in text for each in sentences_of(rest, self.lang, own_tokens)]

        def run(
            some: list[_Job], source: Callable[[Sentence], str], decode: DecodeConfig, is_quiet: bool = True
        ) -> list[str]:
            model = replace(
                self.model, is_quiet=is_quiet or self.model.is_quiet, owners=([job.line for job in some], len(lines))
            )
            texts = [f"{job.prefix} {source(job.sentence)}".strip() if job.sentence.has_words else "" for job in some]
            return [best.text for (best,) in model.translate(texts, decode, 1, first_line)]

        def redo(
            some: list[_Job], source: Callable[[Sentence], str], decode: DecodeConfig, is_quiet: bool = True
        ) -> None:
            for job, translation in zip(some, run(some, source, decode, is_quiet), strict=True):
                job.translation = translation

        unrepeated = self.decode.model_copy(update={"no_repeat_ngram": self.decode.no_repeat_ngram or _BANNED_REPEAT})
        redo(jobs, Sentence.source, self.decode, is_quiet=False)
        redo([job for job in jobs if self._copies_unmet_terms(job)], Sentence.source, self.decode)
        redo(
            [job for job in jobs if _loops(job.translation) and not _loops(job.sentence.text)],
            Sentence.source,
            unrepeated,
        )
        redo(
            [job for job in jobs if not job.sentence.came_through(job.translation)],
            lambda each: each.source(False),
            unrepeated,
        )
        parts = [replace(job, sentence=Sentence(phrase)) for job in jobs for phrase in job.sentence.phrases()]
        phrases = iter(run(parts, Sentence.source, self.decode))
        found: list[list[str]] = [[] for _ in lines]
        for job in jobs:
            own = job.sentence.phrases()
            found[job.line].append(
                job.sentence.restored(job.translation, dict(zip(own, islice(phrases, len(own)), strict=True)))
            )
        return list(map(joined, found))

    def _copies_unmet_terms(self, job: _Job) -> bool:
        """A term that the model has got right by itself keeps the model's grammar."""
        unmet = self.glossary.unmet(job.sentence.text, job.translation)
        for start, stop, translation in reversed(unmet):
            job.sentence.copy_as(start, stop, translation)
        return bool(unmet)


def _loops(text: str) -> bool:
    return any(len(found[0]) >= 12 and not found[1].isdigit() for found in _LOOP.finditer(f"{text} "))
