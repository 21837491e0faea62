"""A stand-in for a model, which translates by a given function and attends to the word that each word came from."""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from manyheads.config.corpora import Reading
from manyheads.config.decode import DecodeConfig
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.stems import word_spans
from manyheads.decoding.attention import Attended
from manyheads.decoding.ensemble import Translation
from manyheads.decoding.parts import parts_of
from manyheads.documents.formats.choice import format_named
from manyheads.documents.glossary import Glossary
from manyheads.documents.real_text import RealText

WORDS = {"the": "der", "red": "rote", "dog": "Hund", "runs": "rennt", "see": "siehe", "cat": "Katze", "today": "heute"}
WORDS |= {"house": "Haus", "file": "Datei", "files": "Dateien", "save": "sichere", "close": "zu", "window": "Fenster"}


def unchanged(text, _=None):
    return text


def word_by_word(text, _=None):
    return re.sub(r"[A-Za-z]+", lambda word: WORDS.get(word[0].lower(), word[0]), text)


def backwards(text, _=None):
    return " ".join(word_by_word(text).split()[::-1])


def rot13(text, _=None):
    """Every word changes, and each stand-in stays."""
    return re.sub(r"X\d+|[A-Za-z]", lambda found: found[0] if found[0][1:] else codecs.encode(found[0], "rot13"), text)


class _Tokenizer:
    """Its ids are the words themselves."""

    tags = ("<2de>",)
    added_tokens = {"<ORG>": 9}

    def encode_with_offsets(self, text, _is_target):
        spans = word_spans(text)
        return [text[start:stop] for start, stop in spans], spans

    def encode(self, texts):
        return [self.encode_with_offsets(text, False)[0] for text in texts]

    def unknown_words(self, words):
        return [place for place, word in enumerate(words) if word in "\u2603中国"]


@dataclass
class WordModel:
    answer: object  # from a source and the decoding settings, to one translation or a list of them
    is_quiet: bool = False
    owners: object = None
    earlier: object = None
    given: list = field(default_factory=list)
    tokenizer = _Tokenizer()

    def room(self, _side):
        return 400

    def short_parts(self, text):
        return parts_of(text, lambda part: len(word_spans(part)) <= 200)

    def translate(self, texts, decode, n_best, _first_line):
        self.given += texts
        answers = [self.answer(text, decode) for text in texts]
        lists = [[answer] if isinstance(answer, str) else answer for answer in answers]
        return [[Translation(text, -1.0) for text in some[:n_best]] for some in lists]

    def attention(self, sources, targets, _decode):
        found = []
        for source, target in zip(sources, targets, strict=True):
            forms = [{word, word_by_word(word), rot13(word)} for word in source]
            is_match = np.array([[word in some for some in forms] for word in target]).reshape(len(target), len(source))
            distances = np.subtract.outer(np.linspace(0, 1, len(target)), np.linspace(0, 1, len(source)))
            weights = np.exp(30 * is_match - 20 * abs(distances))
            found.append(Attended(weights / weights.sum(1, keepdims=True), np.full(len(target), -0.5)))
        return found


def real_text(answer=word_by_word, terms=None, languages=("en", "de"), marks_terms=False):
    return RealText(WordModel(answer), DecodeConfig(), languages[0], Glossary(terms or {}, languages), marks_terms)


def translated(line, *settings, **named):
    """The `Translated` of one line."""
    return real_text(*settings, **named).translate_lines([line], None, with_details=True)[0]


def sentences_of(line, lang="en", prefix=None):
    """What a model is given for one line."""
    translator = real_text(unchanged, languages=(lang, "xx"))
    translator.translate_lines([line], prefix)
    return translator.model.given


def translated_file(path, format, answer=word_by_word, languages=("en", "de"), **reading):
    passages = list(format_named(format)(languages, Reading(**reading)).passages(Input(Path(path))))
    return "".join(passage.text for passage in real_text(answer).translate(passages, [""] * len(passages)))


def translated_document(content, format, *settings, **named):
    path = Path(f"document.{format}")
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return translated_file(path, format, *settings, **named)
