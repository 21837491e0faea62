"""The joint SentencePiece vocabulary."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import sentencepiece

from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.text import single_spaced
from manyheads.data.tokenizers.base import BOS, EOS, PAD, UNK, Tokenizer
from manyheads.errors import UserError

SPACE = "\u2581"
# In a T5 model of format 1, the score that marks a piece as what transformers calls an added token. SentencePiece
# itself ignores the score of a user-defined piece, and gives none a positive one.
_ADDED = 1.0
# So many characters are always kept: this share of the pieces, or this count if that is more.
_ALPHABETS_SHARE = 1 / 8
_LARGEST_ALPHABET = 256
_LEAST_USE = 1 / 100  # of a character that keeps its piece, as a share of the text's characters for each piece
_LEAST_COVERAGE = 0.98  # SentencePiece takes no less


class SentencePiece(Tokenizer):
    """A tokenizer that is a SentencePiece model. A subclass names the algorithm that learns it."""

    model_type: str

    def __init__(self, path: Path, keeps_spacing: bool = False, settings: Any = None) -> None:
        super().__init__(path, keeps_spacing, settings)
        self._spaced = str if keeps_spacing else single_spaced
        content = path.read_bytes()
        if keeps_spacing:  # it may have been made for another task
            proto = read_proto(path)
            proto.normalizer_spec.remove_extra_whitespaces = False
            content = proto.SerializeToString()
        self._content = content
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=content)
        self.has_unknown = not self._pieces.is_byte(self._pieces.piece_to_id("<0x00>"))

    @classmethod
    def learn_for(cls, data: DataSpec, sample: Callable[[], Iterable[str]]) -> bytes:
        coverage = data.character_coverage
        if coverage == "auto":
            coverage = _fitted_coverage(sample(), data.vocab_size)
        return cls.learn(sample(), data.vocab_size, data.tags, data.task.cls.keeps_spacing, None, coverage)

    @classmethod
    def learn(
        cls,
        sentences: Iterable[str],
        vocab_size: int,
        tags: Sequence[str],
        keeps_spacing: bool,
        settings: Any,
        coverage: float = 1.0,
    ) -> bytes:
        """Learn and return a SentencePiece model that has no unknown text and rewrites no character.

        Each tag is one piece. The characters outside the share `coverage` of the text are spelt as bytes.
        """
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
                character_coverage=coverage,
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
        """Return any SentencePiece model with the special tokens moved to the first four ids.

        It cuts text as before.
        """
        proto = read_proto(path)
        adopted = read_proto(path)
        spec = adopted.trainer_spec
        ids = {entry.piece: id_ for id_, entry in enumerate(proto.pieces)}
        names = [spec.pad_piece, spec.unk_piece, spec.bos_piece, spec.eos_piece]
        if [ids.get(name) for name in names] == [PAD, UNK, BOS, EOS]:
            return path.read_bytes()
        del adopted.pieces[:]
        for name in names:
            if name in ids:
                adopted.pieces.append(proto.pieces[ids[name]])
            else:
                adopted.pieces.add(piece=name, type="CONTROL")
        adopted.pieces.extend(entry for entry in proto.pieces if entry.piece not in names)
        spec.pad_id = PAD
        spec.unk_id = UNK
        spec.bos_id = BOS
        spec.eos_id = EOS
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

    def with_characters(self, characters: Sequence[str]) -> bytes:
        return with_pieces(self.path.read_bytes(), characters)

    def __len__(self) -> int:
        return self._pieces.vocab_size()

    @property
    def never_written(self) -> list[int]:
        """The ids that a search may not choose.

        Unknown text is among these only if bytes stand in for it: T5 writes an unknown for each `Ö`.
        """
        return [PAD, BOS] if self.has_unknown else [PAD, UNK, BOS]

    @property
    def tags(self) -> list[str]:
        pieces = parsed_proto(self._content).pieces
        return [
            entry.piece[1:] for entry in pieces if entry.type == entry.USER_DEFINED and entry.piece.startswith(SPACE)
        ]

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {entry.piece: id_ for id_, entry in enumerate(parsed_proto(self._content).pieces) if _is_added(entry)}

    @cached_property
    def _any_added(self) -> re.Pattern:
        """A pattern that matches and captures any added token, the longest first."""
        longest_first = sorted(self.added_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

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

    def encode_with_offsets(self, text: str, is_target: bool = False) -> tuple[list[int], list[tuple[int, int]]]:
        encoded: Any = self._pieces.encode(text, return_type="offset_mapping")
        return encoded["ids"], encoded["offsets"]

    def _in_parts(self, text: str) -> list[int]:
        """Return a text's ids, cutting it at its added tokens and encoding each part between them by itself."""
        ids = []
        for part in self._any_added.split(text):
            if part in self.added_tokens:
                ids.append(self.added_tokens[part])
            else:
                ids.extend(self._pieces.encode(part.strip()))
        return ids

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return self._pieces.id_to_piece(list(ids))

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text that these ids spell. An unknown is left out."""
        return self._spaced(self._pieces.decode([id_ for id_ in ids if id_ != UNK]))


class Bpe(SentencePiece):
    """A SentencePiece vocabulary that is learnt by byte-pair encoding."""

    model_type = "bpe"


class Unigram(SentencePiece):
    """A SentencePiece vocabulary that is learnt as a unigram language model."""

    model_type = "unigram"


def _fitted_coverage(sentences: Iterable[str], vocab_size: int) -> float:
    """Return the share of the text whose characters are each worth a piece. The others are spelt as bytes.

    An alphabet is covered whole. Thousands of rare characters would take the places of pieces that save more tokens.
    """
    counts: Counter[str] = Counter()
    for sentence in sentences:
        counts.update(sentence)
    if len(counts) <= max(_ALPHABETS_SHARE * vocab_size, _LARGEST_ALPHABET):
        return 1.0
    fewest = _LEAST_USE * counts.total() / vocab_size
    return max(sum(count for count in counts.values() if count >= fewest) / counts.total(), _LEAST_COVERAGE)


def with_pieces(content: bytes, characters: Sequence[str]) -> bytes:
    """Return a SentencePiece model with an ordinary piece for each character. It cuts all other text as before."""
    proto = parsed_proto(content)
    score = min(piece.score for piece in proto.pieces)
    known = {piece.piece for piece in proto.pieces}
    for character in characters:
        if character not in known:
            proto.pieces.add(piece=character, score=score)
    return proto.SerializeToString()


def _is_added(piece: Any) -> bool:
    """Return whether a model's piece is marked as what transformers calls an added token."""
    return piece.score == _ADDED and piece.type == piece.USER_DEFINED


def parsed_proto(content: bytes) -> Any:
    """Return the bytes of a SentencePiece model as a `ModelProto`, which can be edited."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    return ModelProto.FromString(content)


def read_proto(path: Path) -> Any:
    """Return the SentencePiece model in a file as a `ModelProto`, or refuse a file that is not one."""
    try:
        content = path.read_bytes()
        sentencepiece.SentencePieceProcessor(model_proto=content or b"\0")
    except OSError as error:
        raise UserError(f"cannot read the tokenizer {path}: {error.strerror}") from None
    except (RuntimeError, ValueError):
        raise UserError(f"{path} is not a SentencePiece model, such as spiece.model or tokenizer.model") from None
    return parsed_proto(content)
