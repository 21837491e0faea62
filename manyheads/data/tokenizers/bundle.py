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
    """What the class of a tokenizer of transformers knows beyond its files: its tokens' roles, and its frames."""

    rows: int  # of the model's embedding
    vocabulary: list[str | None]  # by the ids of transformers. A row may have no token, and a last token no row
    specials: dict[str, str]  # by role, and `mask`
    added: list[str] = []  # text is cut at these before anything else
    sentence_piece: tuple[str, str] | None = None  # the files that cut sources and targets, if tokenizer.json does not
    before: tuple[list[str], list[str]] = ([], [])  # a source's text, and a target's
    after: list[str] = []  # the end token
    source_has_end: bool = True  # which a language model's tokenizer does not add
    languages: list[str] = []
    new_languages: list[str] = []  # those of them that its class does not know
    tags: list[str] = []
    suppressed: list[str] = []


@dataclass(frozen=True)
class Bundle:
    """The files of a tokenizer of transformers, by name, and its conventions."""

    files: dict[str, bytes]
    conventions: Conventions

    @classmethod
    def read(cls, source: Path | bytes) -> Self:
        """Return the bundle in an archive, given as a file or as its bytes, or refuse one that is not a bundle."""
        try:
            with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
                files = {Path(name).name: archive.read(name) for name in archive.namelist()}
            return cls(files, Conventions.model_validate_json(files.pop(_CONVENTIONS)))
        except (OSError, zipfile.BadZipFile, KeyError, ValidationError):
            raise UserError(f"{source!s:.200} is neither a tokenizer.json nor an imported model's tokenizer") from None

    def content(self) -> bytes:
        """Return the bundle as the bytes of a zip archive.

        It is undated and not compressed, so that the same tokenizer has the same checksum anywhere.
        """
        later_keys = {"source_has_end"} if self.conventions.source_has_end else None  # so that checksums stay
        conventions = self.conventions.model_dump_json(exclude=later_keys)
        out = io.BytesIO()
        with zipfile.ZipFile(out, "w") as archive:
            for name, content in sorted(self.files.items() | {(_CONVENTIONS, conventions)}):
                archive.writestr(zipfile.ZipInfo(name), content)
        return out.getvalue()

    def json(self, name: str) -> dict[str, Any]:
        """Return the parsed content of one of its JSON files, or an empty dict if it has no such file."""
        return json.loads(self.files.get(name, b"{}"))

    @cached_property
    def hf_ids(self) -> dict[str, int]:
        """The id that transformers gives each token."""
        return {token: id_ for id_, token in enumerate(self.conventions.vocabulary) if token is not None}

    @cached_property
    def order(self) -> list[int]:
        """For each id of this package, the id of transformers.

        The special tokens come first, and an ordinary one fills any gap among them.
        """
        specials = self.conventions.specials
        firsts = [self.hf_ids[specials[role]] if role in specials else None for role in ROLES]
        rest = (id_ for id_ in range(self.conventions.rows) if id_ not in firsts)
        return [*(next(rest) if id_ is None else id_ for id_ in firsts), *rest]

    def extended(self, tokens: Sequence[str] = (), tags: Sequence[str] = (), languages: Sequence[str] = ()) -> "Bundle":
        """Return the bundle with these tokens, tags and language codes added.

        In this package's numbering the old ids stay, and the new ones follow them. A token that it has keeps its id.
        """
        old = self.conventions
        new = [token for token in dict.fromkeys([*tokens, *tags, *languages]) if token not in self.hf_ids]
        named = {"tags": list(dict.fromkeys([*old.tags, *tags])), "languages": [*old.languages, *languages]}
        named["new_languages"] = [*old.new_languages, *languages]
        if not new:
            return Bundle(self.files, old.model_copy(update=named))
        # transformers numbers added tokens without gaps, and CTranslate2 takes Marian's padding to be the last.
        gaps = {id_: f"<unused_{id_}>" for id_, token in enumerate(old.vocabulary) if token is None}
        vocabulary = [token if token is not None else gaps[id_] for id_, token in enumerate(old.vocabulary)]
        ends_in_padding = old.sentence_piece is not None and vocabulary[-1] == old.specials.get("pad")
        at = len(vocabulary) - 1 if ends_in_padding else len(vocabulary)
        vocabulary[at:at] = new
        added = dict.fromkeys([*gaps.values(), *languages], True)  # and whether each is a special token
        added |= {token: False for token in new if token not in languages}
        changes = {"rows": len(vocabulary), "vocabulary": vocabulary, "added": [*old.added, *added]}
        return Bundle(renumbered(self.files, vocabulary, added), old.model_copy(update=named | changes))

    def trimmed(self, kept: Collection[str]) -> "Bundle":
        """Return the bundle with only these tokens, and those that stand for something other than text."""
        old = self.conventions
        kept = {*kept, *old.specials.values(), *old.added, *old.languages, *old.tags, *old.suppressed}
        by_id = {id_: token for id_, token in enumerate(old.vocabulary) if token is not None and token in kept}
        vocabulary = list(by_id.values())
        changes = {"rows": sum(id_ < old.rows for id_ in by_id), "vocabulary": vocabulary}
        return Bundle(renumbered(self.files, vocabulary, {}), old.model_copy(update=changes))
