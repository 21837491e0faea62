"""Writing the translation of a string, so that the program which reads it finds the same syntax as in the source."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from manyheads.documents.passages import Code, Part, text_of
from manyheads.documents.strings import printf
from manyheads.documents.strings.dialect import Dialect
from manyheads.documents.strings.lexer import LITERALS, tokens_of
from manyheads.documents.strings.mnemonics import Mnemonic
from manyheads.documents.tags import TAG, name_of

# Tokens of which a translation may have more or fewer, and those that are counted in another way.
_NOT_COUNTED = {*LITERALS, "emphasis", "link_start", "bracket_end", "code_span", "bracketed", "entity"}
_NOT_COUNTED |= {"percent", "conversion", "apostrophes"}
_TAG = re.compile(TAG)  # wherever it lies, since a browser knows nothing of the other tokens
_OF_SYNTAX = re.compile(r"[{}<>%$#|\\`]")
_PUNCTUATION = re.compile(r"[!-+/:-@\[-`{-~]")


@dataclass(frozen=True)
class Spelling:
    """The `Writer` of one string. It escapes what the source escapes."""

    source: str
    dialect: Dialect
    entities: dict[str, str]  # the source's, by their characters
    mnemonic: Mnemonic | None
    arguments: list[Code]  # in the source's order, the codes whose conversions get numbers if that order changes

    def __call__(self, parts: list[Part]) -> str | None:
        """Return the string of these parts, unless the words of a model would change its syntax.

        Such words are tried again without their special characters, and then with spaces between them and the codes.
        """
        parts = printf.numbered(parts, self.arguments)
        codes = " ".join(part.text for part in parts if isinstance(part, Code))
        plain = [_OF_SYNTAX.sub("", str(part)) if self._is_the_models(part) else part for part in parts]
        spaced = [
            f" {_PUNCTUATION.sub('', str(part)).strip()} " if self._is_the_models(part) else part for part in parts
        ]
        for attempt in (parts, plain, spaced):
            keeps_words = all(
                text_of(new).strip() or not text_of(old).strip() for old, new in zip(parts, attempt, strict=True)
            )
            if keeps_words and self._has_only(codes, self._string(attempt, None)):
                return self._string(attempt, self.mnemonic)
        return None

    def _is_the_models(self, part: Part) -> bool:
        """Return whether a part is words, and not what sticks to a placeholder in the source, as in `%s:%d`."""
        return isinstance(part, str) and (" " in part or part not in self.source)

    def _has_only(self, codes: str, string: str) -> bool:
        """Return whether a string has all the syntax of these codes, and no more than the source has."""
        is_printf = self.dialect.is_printf
        conversions = printf.conversions_in(codes, is_printf)
        if (conversions or is_printf) and printf.conversions_in(string, is_printf) != conversions:
            return False
        needed = self._syntax_of(codes)
        return needed <= self._syntax_of(string) <= needed | self._syntax_of(self.source)

    def _syntax_of(self, string: str) -> Counter[str]:
        """Return the tokens of a string that a program acts on, each with its count."""
        tokens = (token for token in tokens_of(string, self.dialect) if token.name not in _NOT_COUNTED)
        tags = Counter(f"<{name_of(tag)}" for tag in _TAG.findall(string))
        return Counter(string[token.start : token.stop] for token in tokens) + tags

    def _string(self, parts: list[Part], mnemonic: Mnemonic | None) -> str:
        """Return the parts as one string, with the words escaped."""
        escaped = [self._escaped(part, index == len(parts) - 1) for index, part in enumerate(parts)]
        return "".join(map(text_of, mnemonic.put_into(escaped) if mnemonic else escaped))

    def _escaped(self, part: Part, is_last: bool) -> Part:
        """Return some words with the source's escapes. A code stays as it is."""
        if isinstance(part, Code):
            return part
        # In ICU, an apostrophe before a brace would make text of it, as in the French l'{name}.
        is_before_a_brace = self.dialect.depth if is_last else self._quotes_by_apostrophes
        if part.endswith("'") and is_before_a_brace and "'" not in self.entities:
            part = f"{part[:-1]}\u2019"
        return part.translate(self._escapes)

    @cached_property
    def _quotes_by_apostrophes(self) -> bool:
        """Whether it may be an ICU message. One with `'{name}'` is not, or else its author has meant the quoting."""
        return ("{" in self.source or self.dialect.depth > 0) and "'{" not in self.source

    @cached_property
    def _escapes(self) -> dict[int, str]:
        """The spelling of each character that cannot stand for itself in this string."""
        tokens = list(tokens_of(self.source, self.dialect))
        names = {token.name for token in tokens}
        starts = [0, *(token.stop for token in tokens)]
        stops = [*(token.start for token in tokens), len(self.source)]
        bare = "".join(self.source[start:stop] for start, stop in zip(starts, stops, strict=True))
        escapes: dict[str, str] = {}
        if self.dialect.has_markup and (self.entities.keys() - {"'"} or "</" in self.source):
            escapes |= {
                character: entity for character, entity in (("&", "&amp;"), ("<", "&lt;")) if character not in bare
            }
        if self._quotes_by_apostrophes and re.search(
            r"\{[0-9]", self.source
        ):  # in Java's, every one begins a quotation
            escapes["'"] = "\u2019"
        escapes |= {character: entity for character, entity in self.entities.items() if character in "&<>\"'\xa0"}
        if self.dialect.is_printf or (names & {"percent", "conversion"} and "%" not in bare):
            escapes["%"] = "%%"
        return {ord(character): spelling for character, spelling in escapes.items()}
