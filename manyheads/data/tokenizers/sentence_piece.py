"""The joint SentencePiece vocabulary."""

import io
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import sentencepiece

from manyheads.data.corpora.text import single_spaced
from manyheads.data.tokenizers.base import BOS, EOS, PAD, UNK, Tokenizer
from manyheads.errors import UserError

SPACE = "\u2581"
# In a T5 model of format 1, the score that marks a piece as what transformers calls an added token. SentencePiece
# itself ignores the score of a user-defined piece, and gives none a positive one.
_ADDED = 1.0


class SentencePiece(Tokenizer):
    model_type: str

    def __init__(self, path: Path, keeps_spacing: bool = False, settings: Any = None) -> None:
        super().__init__(path, keeps_spacing, settings)
        self._spaced = str if keeps_spacing else single_spaced
        content = path.read_bytes()
        if keeps_spacing:  # it may have been made for another task
            proto = read_proto(path)
            proto.normalizer_spec.remove_extra_whitespaces = False
            content = proto.SerializeToString()
        self._content, self._pieces = content, sentencepiece.SentencePieceProcessor(model_proto=content)
        self.has_unknown = not self._pieces.is_byte(self._pieces.piece_to_id("<0x00>"))

    @classmethod
    def learn(
        cls, sentences: Iterable[str], vocab_size: int, tags: Sequence[str], keeps_spacing: bool, settings: Any
    ) -> bytes:
        """A SentencePiece model that has no unknown text and rewrites no character. Each tag is one piece."""
        model = io.BytesIO()
        spacing: dict[str, Any] = {
            "remove_extra_whitespaces": False,
            "add_dummy_prefix": False,
            "allow_whitespace_only_pieces": True,
        }
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                model_type=cls.model_type,
                vocab_size=vocab_size,
                character_coverage=1.0,
                byte_fallback=True,
                normalization_rule_name="identity",
                user_defined_symbols=[SPACE + tag for tag in tags],
                pad_id=PAD,
                unk_id=UNK,
                bos_id=BOS,
                eos_id=EOS,
                num_threads=4,  # fixed, because the result depends on it and the model records it
                minloglevel=2,
                **(spacing if keeps_spacing else {}),
            )
        except RuntimeError as error:
            problem = f"data.vocab_size={vocab_size} is too"
            if most := re.search(r"value <= (\d+)", str(error)):
                raise UserError(f"{problem} large for this corpus: set it to {most[1]} or less") from None
            if least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
                raise UserError(f"{problem} small for this corpus's characters: set it to {least[1]} or more") from None
            raise UserError(f"cannot learn data.vocab_size={vocab_size} pieces from data.train: {error}") from None
        return model.getvalue()

    @classmethod
    def adopt(cls, path: Path) -> bytes:
        """Any SentencePiece model, with our ids for the special tokens. It cuts text as before."""
        proto, adopted = read_proto(path), read_proto(path)
        spec, ids = adopted.trainer_spec, {each.piece: id_ for id_, each in enumerate(proto.pieces)}
        names = [spec.pad_piece, spec.unk_piece, spec.bos_piece, spec.eos_piece]
        if [ids.get(name) for name in names] == [PAD, UNK, BOS, EOS]:
            return path.read_bytes()
        del adopted.pieces[:]
        for name in names:
            adopted.pieces.append(proto.pieces[ids[name]]) if name in ids else adopted.pieces.add(
                piece=name, type="CONTROL"
            )
        adopted.pieces.extend(each for each in proto.pieces if each.piece not in names)
        spec.pad_id, spec.unk_id, spec.bos_id, spec.eos_id = PAD, UNK, BOS, EOS
        return adopted.SerializeToString()

    @classmethod
    def with_tags(cls, content: bytes, tags: Sequence[str]) -> bytes:
        if not tags:
            return content
        proto = parsed_proto(content)
        known = {piece.piece for piece in proto.pieces} | {SPACE + p.piece for p in proto.pieces if _is_added(p)}
        if not (new := [SPACE + tag for tag in tags if SPACE + tag not in known]):
            return content
        for piece in new:
            proto.pieces.add(piece=piece, type="USER_DEFINED")
        return proto.SerializeToString()

    def __len__(self) -> int:
        return self._pieces.vocab_size()

    @property
    def never_written(self) -> list[int]:
        """Unknown text is among these only if bytes stand in for it: T5 writes an unknown for each `Ö`."""
        return [PAD, BOS] if self.has_unknown else [PAD, UNK, BOS]

    @property
    def tags(self) -> list[str]:
        pieces = parsed_proto(self._content).pieces
        return [each.piece[1:] for each in pieces if each.type == each.USER_DEFINED and each.piece.startswith(SPACE)]

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {each.piece: id_ for id_, each in enumerate(parsed_proto(self._content).pieces) if _is_added(each)}

    @cached_property
    def _any_added(self) -> re.Pattern:
        return re.compile(f"({'|'.join(map(re.escape, sorted(self.added_tokens, key=len, reverse=True)))})")

    def ordinary_pieces(self) -> list[str]:
        return [piece.piece if piece.type == piece.NORMAL else "" for piece in parsed_proto(self._content).pieces]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        spaced = [self._spaced(text) for text in texts]
        encoded = self._pieces.encode(spaced) if texts else []
        if not self.added_tokens or self.keeps_spacing:
            return encoded
        return [
            self._in_parts(text) if self._any_added.search(text) else ids
            for text, ids in zip(spaced, encoded, strict=True)
        ]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        found: Any = self._pieces.encode(text, return_type="offset_mapping")
        return found["ids"], found["offsets"]

    def _in_parts(self, text: str) -> list[int]:
        parts, added = self._any_added.split(text), self.added_tokens
        return [
            id_ for part in parts for id_ in ([added[part]] if part in added else self._pieces.encode(part.strip()))
        ]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return self._pieces.id_to_piece(list(ids))

    def decode(self, ids: Sequence[int]) -> str:
        """An unknown is left out."""
        return self._spaced(self._pieces.decode([id_ for id_ in ids if id_ != UNK]))


class Bpe(SentencePiece):
    model_type = "bpe"


class Unigram(SentencePiece):
    model_type = "unigram"


def _is_added(piece: Any) -> bool:
    return piece.score == _ADDED and piece.type == piece.USER_DEFINED


def parsed_proto(content: bytes) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    return ModelProto.FromString(content)


def read_proto(path: Path) -> Any:
    try:
        content = path.read_bytes()
        sentencepiece.SentencePieceProcessor(model_proto=content or b"\0")
    except OSError as error:
        raise UserError(f"cannot read the tokenizer {path}: {error.strerror}") from None
    except (RuntimeError, ValueError):
        raise UserError(f"{path} is not a SentencePiece model, such as spiece.model or tokenizer.model") from None
    return parsed_proto(content)
