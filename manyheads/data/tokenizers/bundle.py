"""A tokenizer of transformers as one archive: its own files, and what its class would otherwise know.

The files stay as they came until the vocabulary changes, so an export hands back the same tokenizer.
"""

import io
import json
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from manyheads.data.tokenizers.renumbering import renumbered
from manyheads.errors import UserError

ROLES = ("pad", "unk", "bos", "eos")  # in the order of our ids
LANGUAGE = "$language"  # in a frame, the code of that side's language
DESCRIPTION = "tokenizer.json"
_CONVENTIONS = "manyheads.json"


class Conventions(BaseModel, frozen=True):
    rows: int  # of the model's embedding
    vocabulary: list[str | None]  # by their ids. A row may have no token, and a last token no row
    specials: dict[str, str]  # by role, and `mask`
    added: list[str] = []  # text is cut at these before anything else
    sentence_piece: tuple[str, str] | None = None  # the files that cut sources and targets, if tokenizer.json does not
    before: tuple[list[str], list[str]] = ([], [])  # a source's text, and a target's
    after: list[str] = []  # the end token
    languages: list[str] = []
    new_languages: list[str] = []  # those of them that its class does not know
    tags: list[str] = []
    suppressed: list[str] = []


@dataclass(frozen=True)
class Bundle:
    files: dict[str, bytes]
    conventions: Conventions

    @classmethod
    def read(cls, source: Path | bytes) -> Self:
        try:
            with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
                files = {Path(name).name: archive.read(name) for name in archive.namelist()}
            return cls(files, Conventions.model_validate_json(files.pop(_CONVENTIONS)))
        except (OSError, zipfile.BadZipFile, KeyError, ValidationError):
            raise UserError(f"{source!s:.200} is neither a tokenizer.json nor an imported model's tokenizer") from None

    def content(self) -> bytes:
        """Undated and not compressed, so that the same tokenizer has the same checksum anywhere."""
        with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
            for name, content in sorted(self.files.items() | {(_CONVENTIONS, self.conventions.model_dump_json())}):
                archive.writestr(zipfile.ZipInfo(name), content)
        return out.getvalue()

    def json(self, name: str) -> dict[str, Any]:
        return json.loads(self.files.get(name, b"{}"))

    @cached_property
    def their_ids(self) -> dict[str, int]:
        return {token: id_ for id_, token in enumerate(self.conventions.vocabulary) if token is not None}

    @cached_property
    def order(self) -> list[int]:
        """Their id for each of ours. The special tokens come first, and an ordinary one fills any gap among them."""
        specials = self.conventions.specials
        firsts = [self.their_ids[specials[role]] if role in specials else None for role in ROLES]
        rest = (id_ for id_ in range(self.conventions.rows) if id_ not in firsts)
        return [*(next(rest) if id_ is None else id_ for id_ in firsts), *rest]

    def extended(self, tokens: Sequence[str] = (), tags: Sequence[str] = (), languages: Sequence[str] = ()) -> "Bundle":
        """Our ids stay, and the new ones follow them. Those that it has already keep theirs."""
        old = self.conventions
        new = [token for token in dict.fromkeys([*tokens, *tags, *languages]) if token not in self.their_ids]
        named = {"tags": list(dict.fromkeys([*old.tags, *tags])), "languages": [*old.languages, *languages]}
        named["new_languages"] = [*old.new_languages, *languages]
        if not new:
            return Bundle(self.files, old.model_copy(update=named))
        # transformers numbers added tokens without gaps, and CTranslate2 takes Marian's padding to be the last.
        gaps = {id_: f"<unused_{id_}>" for id_, token in enumerate(old.vocabulary) if token is None}
        vocabulary = [token if token is not None else gaps[id_] for id_, token in enumerate(old.vocabulary)]
        at = len(vocabulary) - (old.sentence_piece is not None and vocabulary[-1] == old.specials.get("pad"))
        vocabulary[at:at] = new
        added = dict.fromkeys([*gaps.values(), *languages], True) | {t: False for t in new if t not in languages}
        changes = {"rows": len(vocabulary), "vocabulary": vocabulary, "added": [*old.added, *added]}
        return Bundle(renumbered(self.files, vocabulary, added), old.model_copy(update=named | changes))

    def trimmed(self, kept: Collection[str]) -> "Bundle":
        """To these tokens, and those that stand for something other than text."""
        old = self.conventions
        kept = {*kept, *old.specials.values(), *old.added, *old.languages, *old.tags, *old.suppressed}
        by_id = {id_: token for id_, token in enumerate(old.vocabulary) if token is not None and token in kept}
        vocabulary = list(by_id.values())
        changes = {"rows": sum(id_ < old.rows for id_ in by_id), "vocabulary": vocabulary}
        return Bundle(renumbered(self.files, vocabulary, {}), old.model_copy(update=changes))
