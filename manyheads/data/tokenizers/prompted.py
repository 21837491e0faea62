"""A tokenizer that puts each source into a prompt, for a language model.

The whole prompt is cut into tokens as one text, so that the ids are those which transformers gives it. The tokens
that are the same for any source are the source's frame, and so the rest of the package need not know of prompts.
"""

import copy
import re
from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple, Self

import langcodes

from manyheads.config.prompts import names_in
from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.conversations import Message, messages_in
from manyheads.data.corpora.languages import language_code, stated_script
from manyheads.data.tokenizers.base import EOS, Frame, Tokenizer
from manyheads.data.tokenizers.bundle import DESCRIPTION
from manyheads.data.tokenizers.chat import ChatTemplate, own_template
from manyheads.data.tokenizers.hugging_face import HuggingFace
from manyheads.errors import UserError

# Characters that Unicode reserves for a program's own use.
_BREAK = "\ufdd0"  # no token spans it
_SOURCE = "\ufdd2"
_TARGET = "\ufdd3"
_PROBES = ("A", "b.", "1", '"c"', "/", "(d)", "日。", "...", "'s", "-")  # texts whose ends may merge with a prompt's


class _Wording(NamedTuple):
    """The text around a source and its target, for one pair of languages."""

    opening: str
    closing: str  # between the two
    lead: str  # the spaces after that, which belong to the target's first token
    frame: Frame  # of the source
    end: int  # the token that ends the target


class _Turn(NamedTuple):
    """What a chat template puts around the assistant's answer, after the prompt."""

    before: str  # such as a space, or Qwen 3's empty thought
    after: str


class Prompted(HuggingFace):
    """A tokenizer of transformers with `data.prompt`, which may be a user's message in its chat template."""

    def __init__(self, path: Path, data: DataSpec) -> None:
        super().__init__(path, data.task.cls.keeps_spacing)
        self._plain = HuggingFace(path, self.keeps_spacing)
        self._cutters = self._plain._cutters
        self.prompt = data.prompt or "{source}"
        self.is_chat = bool(own_template(self.bundle)) if data.chat == "auto" else data.chat
        self._template = ChatTemplate(self.bundle)
        self._is_continued = data.is_for_a_decoder_alone  # by the target, in one sequence
        self._between: tuple[str | None, str | None] = (None, None)
        self._wordings: dict[tuple, _Wording] = {}  # by languages, and shared with copies
        added = self.bundle.json(DESCRIPTION).get("added_tokens", [])
        self._specials = {token["content"] for token in added if token.get("special")}

    @property
    def unprompted(self) -> Tokenizer:
        return self._plain

    def between(self, source_lang: str | None, target_lang: str | None) -> Self:
        bound = copy.copy(super().between(source_lang, target_lang))
        bound._between = (source_lang or self._between[0], target_lang or self._between[1])
        return bound

    def frame(self, side: str) -> Frame:
        if side == "source":
            return self._wording.frame
        return Frame((), (self._wording.end,)) if self._is_continued else super().frame(side)

    def text_of(self, source: str) -> str:
        """Return the whole prompt for a source, but for any special tokens that the tokenizer itself adds."""
        return self._wording.opening + source + self._wording.closing

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text's prompt, without its frame. A text may also be a conversation."""
        wording = self._wording
        sources = []
        for text, ids in zip(texts, self._whole_prompts(texts), strict=True):
            within = _within(ids, wording.frame) if text.strip() else []
            if within is None:  # it has merged with more of the prompt than any probe did
                (within,) = self._ids([self._as_text(text)])
            if len(within) == 1 and not wording.frame.size:  # decoding needs a token before the last one
                within = [EOS, *within]
            sources.append(within)
        return sources

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids as it is cut where it follows a prompt."""
        texts = [self._as_text(text) if text.strip() else "" for text in texts]
        if self.keeps_spacing and self.is_chat and self._turn.before.strip():
            texts = [text and self._template.turn_of(text).removesuffix(self._turn.after) for text in texts]
        if not self._is_continued:
            return self._ids(texts)
        before, lead = self._before_targets
        (known,) = self._ids([before])
        targets = []
        for text, ids in zip(texts, self._ids([before + lead + text for text in texts]), strict=True):
            within = _within(ids, Frame(tuple(known), ())) if text else []
            targets.append(self._ids([lead + text])[0] if within is None else within)
        return targets

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        return self._plain.encode_words(words)

    def encode_with_offsets(self, text: str, is_target: bool = False) -> tuple[list[int], list[tuple[int, int]]]:
        (ids,) = self.encode_targets([text]) if is_target else self.encode([text])
        before = "".join(self._before_targets) if is_target else self._wording.opening
        before = "" if is_target and not self._is_continued else before
        whole, offsets = super().encode_with_offsets(before + text + ("" if is_target else self._wording.closing))
        first = next((n for n in reversed(range(len(whole))) if whole[n : n + len(ids)] == ids), None)
        if first is None:
            return Tokenizer.encode_with_offsets(self, text, is_target)
        within = [[min(max(at - len(before), 0), len(text)) for at in span] for span in offsets[first:][: len(ids)]]
        return ids, [(start, stop) for start, stop in within]

    def unknown_words(self, texts: Sequence[str], are_targets: bool = False) -> dict[int, list[str]]:
        return self._plain.unknown_words([self._as_text(text).replace(_BREAK, " ") for text in texts], are_targets)

    def as_context(self, text: str) -> str:
        return self._special.sub(" ", text)

    def with_context(self, ids: list[int], earlier: list[list[int]], most: int) -> list[int]:
        """Put the texts before the source, in their order and a line each, as a language model is used to them."""
        context = [id_ for text in reversed(earlier) for id_ in (*text, *self._line_break)]
        return context[-most:] + ids

    @cached_property
    def _line_break(self) -> list[int]:
        """The one token that ends a line, or the end token if the tokenizer has none."""
        return self._ids(["\n"])[0][-1:] or [EOS]

    def decode(self, ids: Sequence[int]) -> str:
        text = super().decode([id_ for id_ in ids if id_ != self._wording.end])
        return text.removeprefix(self._wording.lead)

    def spelling(self, ids: Sequence[int]) -> str:
        if not self.keeps_spacing:
            return self.decode(ids)
        return self._cutter.decode([self._to_hf_id[id_] for id_ in ids])

    @property
    def _before_targets(self) -> tuple[str, str]:
        """Some text that ends as a prompt does, and the spaces between that and a target."""
        return f".{self._wording.closing}", self._wording.lead

    @property
    def _wording(self) -> _Wording:
        if self._between not in self._wordings:
            self._wordings[self._between] = self._new_wording()
        return self._wordings[self._between]

    def _new_wording(self) -> _Wording:
        """Work out the text around a source, and which of its tokens are the same for any source."""
        text = self.prompt.format(source=_SOURCE, **self._names_of_languages())
        end = EOS
        if self.is_chat:
            text = self._in_chat([{"role": "user", "content": text.rstrip()}])
            ending = self._special.match(self._turn.after.lstrip())
            end = self._id(ending[0]) if ending else EOS
        if text.count(_SOURCE) != 1:
            raise UserError("the model's chat template does not show the user's message once: set data.chat=false")
        opening, _, closing = text.rstrip(" ").partition(_SOURCE)
        lead = text[len(text.rstrip(" ")) :] if self._is_continued else ""
        if self.keeps_spacing:  # a source may then be a conversation, which has other text around it
            return _Wording(opening, closing, lead, Frame((), ()), end)
        probes = [self._with_own_frame(ids) for ids in self._ids([opening + probe + closing for probe in _PROBES])]
        before = commonprefix(probes)  # noqa: RUF071
        after = commonprefix([ids[len(before) :][::-1] for ids in probes])[::-1]  # noqa: RUF071
        return _Wording(opening, closing, lead, Frame(tuple(before), tuple(after)), end)

    def _names_of_languages(self) -> dict[str, str]:
        """Return the English name of each language that the prompt mentions."""
        names = {}
        for side, lang, flag in zip(("source", "target"), self._between, ("--from", "--to"), strict=True):
            if f"{side}_language" not in names_in(self.prompt):
                continue
            if not lang:
                raise UserError(f"this model's prompt names the {side}'s language: give {flag}, or {side}_lang")
            names[f"{side}_language"] = _name_of(lang)
        return names

    @cached_property
    def _turn(self) -> _Turn:
        before, found, after = self._template.turn_of(_TARGET).partition(_TARGET)
        if not found:
            raise UserError("the model's chat template does not show the assistant's message: set data.chat=false")
        return _Turn(before, after)

    def _in_chat(self, messages: list[Message]) -> str:
        """Return a conversation's text up to where the answer begins.

        A translation begins after any empty thought. An instruction's answer may have a thought of its own, so whatever
        the template makes of that is a part of the answer.
        """
        before = self._turn.before
        return self._template.prompt_of(messages) + ("" if self.keeps_spacing and before.strip() else before)

    def _whole_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return all the ids of each text's prompt."""
        prompts = []
        are_chats = []
        for text in texts:
            messages = messages_in(text) if self.keeps_spacing else None
            if messages:
                safe = [message | {"content": self._as_text(message["content"])} for message in messages]
                prompts.append(self._in_chat(safe).rstrip(" "))
            else:
                prompts.append(self.text_of(self._as_text(text.strip() if self.is_chat else text)))
            are_chats.append(bool(messages))
        encoded = zip(self._ids(prompts), are_chats, strict=True)
        return [ids if is_chat else self._with_own_frame(ids) for ids, is_chat in encoded]

    def _with_own_frame(self, ids: list[int]) -> list[int]:
        """Return a prompt's ids with the tokenizer's special ones. A chat template writes those itself."""
        if self.is_chat:
            return ids
        before, end = HuggingFace.frame(self, "source")
        return [*before, *ids, *(() if self._is_continued else end)]

    @cached_property
    def _special(self) -> re.Pattern:
        """The pattern of the tokens that mark a conversation's turns and the like."""
        return re.compile("|".join(map(re.escape, sorted(self._specials, key=len, reverse=True))) or "(?!)")

    def _as_text(self, text: str) -> str:
        """Return a user's text with a break in whatever spells a special token, so that it cannot end a turn."""
        text = text.replace(_TARGET, "")
        return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, whose parts between breaks are cut one by one."""
        parts = [text.split(_BREAK) for text in texts]
        encoded = iter(self._cutter.encode([part for of_text in parts for part in of_text], is_target=False))
        return [[self._from_hf_id[id_] for _ in of_text for id_ in next(encoded)] for of_text in parts]


def _within(ids: list[int], frame: Frame) -> list[int] | None:
    """Return the ids without the frame, or None if they do not have it around them."""
    before, end = frame
    stop = len(ids) - len(end)
    has_it = stop > len(before) and tuple(ids[: len(before)]) == before and tuple(ids[stop:]) == end
    return ids[len(before) : stop] if has_it else None


def _name_of(lang: str) -> str:
    """Return a language's English name, with its script or its region if its code has one."""
    tag = lang.replace("_", "-")
    if not (langcodes.tag_is_valid(tag) and (stated_script(lang) or "-" in tag)):
        tag = language_code(lang)
    return langcodes.get(tag).display_name() if langcodes.tag_is_valid(tag) else lang
