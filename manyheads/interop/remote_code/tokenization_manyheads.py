"""A SentencePiece model, as a model that was trained with manyheads uses it."""

from pathlib import Path
from typing import Any

import sentencepiece
from transformers import PreTrainedTokenizer


class ManyheadsTokenizer(PreTrainedTokenizer):
    """The tokenizer of an export whose SentencePiece model was trained with manyheads.

    A text ends in the end token, unless the model `continues` it: then it begins with the start token.
    """

    # The second is for an import.
    vocab_files_names = {"vocab_file": "spiece.model", "original_file": "manyheads.tokenizer"}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file: str, original_file: str, continues: bool = False, **options: Any) -> None:
        self.files = [Path(vocab_file), Path(original_file)]
        self.continues = continues
        self.pieces = sentencepiece.SentencePieceProcessor(model_file=vocab_file)
        super().__init__(continues=continues, **options)

    @property
    def vocab_size(self) -> int:
        return self.pieces.vocab_size()

    def get_vocab(self) -> dict[str, int]:
        return {self.pieces.id_to_piece(id_): id_ for id_ in range(self.vocab_size)} | self.added_tokens_encoder

    def _tokenize(self, text: str) -> list[str]:
        return self.pieces.encode(text, out_type=str)

    def _convert_token_to_id(self, token: str) -> int:
        return self.pieces.piece_to_id(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self.pieces.id_to_piece(index)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self.pieces.decode(tokens) if tokens else ""

    def build_inputs_with_special_tokens(self, first: list[int], second: list[int] | None = None) -> list[int]:
        ids = [*first, *(second or [])]
        return [self.bos_token_id, *ids] if self.continues else [*ids, self.eos_token_id]

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str, ...]:
        for file in self.files:
            Path(save_directory, file.name).write_bytes(file.read_bytes())
        return tuple(str(Path(save_directory, file.name)) for file in self.files)
