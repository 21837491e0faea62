"""Translating lines of real text: a sentence at a time, and once more for each that has come out wrong."""

import re
from collections.abc import Sequence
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
    """One sentence to translate, with the index of its line and its latest translation."""

    line: int
    prefix: str
    sentence: Sentence
    translation: str = ""

    def source(self, with_stand_ins: bool) -> str:
        """Return the text that the model is given, which is empty if the sentence has nothing to translate."""
        if not self.sentence.has_words:
            return ""
        return f"{self.prefix} {self.sentence.source(with_stand_ins)}".strip()


@dataclass(frozen=True)
class RealText:
    """A translator of lines that may have several sentences, markup and glossary terms."""

    model: Ensemble
    decode: DecodeConfig
    lang: str  # of the source
    glossary: Glossary

    @classmethod
    def of(
        cls, folder: ModelFolder, model: Ensemble, request: DecodingRequest, as_is: bool, glossary: Glossary
    ) -> Self | None:
        """Return a translator of real text for this model and request, or None where lines are taken as they are."""
        lang = None if as_is else folder.sentence_language(request)
        if glossary and not lang:
            raise UserError("a glossary is for a model that translates, and not for --as-is or an n-best list")
        return cls(model, request.decode, lang, glossary) if lang else None

    def translate(self, lines: Sequence[str], prefix: str | None, first_line: int = 1) -> list[str]:
        """Return the translation of each line, made a sentence at a time, with its markup put back.

        A sentence is translated again if it misses a glossary term, if it loops, or if it loses or repeats what was to
        be copied. `prefix` goes before each sentence, and `first_line` is the first line's number.
        """
        jobs = self._jobs(lines, prefix)

        def run(
            some: list[_Job], decode: DecodeConfig, with_stand_ins: bool = True, is_quiet: bool = True
        ) -> list[str]:
            """Return the best translation of each of these sentences."""
            owners = ([job.line for job in some], len(lines))
            model = replace(self.model, is_quiet=is_quiet or self.model.is_quiet, owners=owners)
            texts = [job.source(with_stand_ins) for job in some]
            return [best.text for (best,) in model.translate(texts, decode, 1, first_line)]

        _record(jobs, run(jobs, self.decode, is_quiet=False))

        missed_terms = [job for job in jobs if self._copies_unmet_terms(job)]
        _record(missed_terms, run(missed_terms, self.decode))

        unrepeated = self.decode.model_copy(update={"no_repeat_ngram": self.decode.no_repeat_ngram or _BANNED_REPEAT})
        looped = [job for job in jobs if _loops(job.translation) and not _loops(job.sentence.text)]
        _record(looped, run(looped, unrepeated))

        lost_stand_ins = [job for job in jobs if not job.sentence.came_through(job.translation)]
        _record(lost_stand_ins, run(lost_stand_ins, unrepeated, with_stand_ins=False))

        phrase_jobs = [replace(job, sentence=Sentence(phrase)) for job in jobs for phrase in job.sentence.phrases()]
        return _as_lines(jobs, run(phrase_jobs, self.decode), len(lines))

    def _jobs(self, lines: Sequence[str], prefix: str | None) -> list[_Job]:
        """Divide the lines into sentences. The tags that a line begins with go before each of its sentences."""
        tags = set(self.model.tokenizer.tags)
        own_tokens = tags | set(self.model.tokenizer.added_tokens)
        jobs = []
        for number, line in enumerate(lines):
            leading = list(takewhile(lambda word: word in tags, line.split()))
            pieces = line.split(maxsplit=len(leading))
            if len(pieces) > len(leading):  # the last piece is all the text after the tags
                opening = " ".join(filter(None, [prefix, *leading]))
                sentences = sentences_of(pieces[-1], self.lang, own_tokens)
                jobs += [_Job(number, opening, sentence) for sentence in sentences]
        return jobs

    def _copies_unmet_terms(self, job: _Job) -> bool:
        """Mark the terms that the job's translation misses to be copied in, and return whether it missed any.

        A term that the model has got right by itself keeps the model's grammar.
        """
        unmet = self.glossary.unmet(job.sentence.text, job.translation)
        for start, stop, translation in reversed(unmet):
            job.sentence.copy_as(start, stop, translation)
        return bool(unmet)


def _record(jobs: list[_Job], translations: list[str]) -> None:
    """Give each job its new translation."""
    for job, translation in zip(jobs, translations, strict=True):
        job.translation = translation


def _as_lines(jobs: list[_Job], phrase_translations: list[str], line_count: int) -> list[str]:
    """Put the markup back in each job's translation, and join those of each line.

    `phrase_translations` has the translations of all the jobs' `phrases`, in order.
    """
    remaining = iter(phrase_translations)
    by_line: list[list[str]] = [[] for _ in range(line_count)]
    for job in jobs:
        phrases = job.sentence.phrases()
        translated = dict(zip(phrases, islice(remaining, len(phrases)), strict=True))
        by_line[job.line].append(job.sentence.restored(job.translation, translated))
    return [joined(sentences) for sentences in by_line]


def _loops(text: str) -> bool:
    """Return whether a text has something other than digits four times running, over 12 characters or more."""
    return any(len(match[0]) >= 12 and not match[1].isdigit() for match in _LOOP.finditer(f"{text} "))
