"""The joint SentencePiece vocabulary."""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import sentencepiece

from manyheads.data.text import single_spaced
from manyheads.errors import UserError

PAD, UNK, BOS, EOS = range(4)
TOKENIZER_FILE = "tokenizer.model"


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())

    def __len__(self) -> int:
        return self._pieces.vocab_size()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids without an end-of-sentence token. Blank text gives none."""
        return self._pieces.encode([single_spaced(text) for text in texts]) if texts else []

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return self._pieces.id_to_piece(list(ids))

    def decode(self, ids: Sequence[int]) -> str:
        """One line of text, even if a byte piece stands for a line break."""
        return single_spaced(self._pieces.decode(list(ids)))


def learn_tokenizer(sentences: Iterable[str], vocab_size: int, vocab_type: str) -> bytes:
    """A SentencePiece model that has no unknown text and rewrites no character."""
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type=vocab_type,
            vocab_size=vocab_size,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            pad_id=PAD,
            unk_id=UNK,
            bos_id=BOS,
            eos_id=EOS,
            num_threads=4,  # fixed, because the result depends on it and the model records it
            minloglevel=2,
        )
    except RuntimeError as error:
        problem = f"data.vocab_size={vocab_size} is too"
        if most := re.search(r"value <= (\d+)", str(error)):
            raise UserError(f"{problem} large for this corpus: set it to {most[1]} or less") from None
        if least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(f"{problem} small for this corpus's characters: set it to {least[1]} or more") from None
        raise UserError(f"cannot learn data.vocab_size={vocab_size} pieces from data.train: {error}") from None
    return model.getvalue()
