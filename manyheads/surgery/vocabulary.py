"""`manyheads extend` and `trim`: an imported model with another vocabulary, and its matrices' rows to match."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from manyheads.checkpoint.model_folder import MODEL_FILE, ModelFolder
from manyheads.checkpoint.tensors import WEIGHTS, TensorShard, files_for, write_index, write_tensor_file
from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.corpora.languages import code_for
from manyheads.data.tokenizers.base import TOKENIZER_FILE, with_prefix
from manyheads.data.tokenizers.bundle import Bundle
from manyheads.data.tokenizers.hugging_face import HuggingFace
from manyheads.data.tokenizers.sentence_piece import SPACE
from manyheads.errors import UserError
from manyheads.files import new_folder, sha256_of_file
from manyheads.interop.weights import is_by_token
from manyheads.parallel.lora import is_factor
from manyheads.wording import plural

_ROWS_AT_ONCE = 10_000
_NOISE = 0.01  # of a matrix's deviation, since two tokens that start alike must still come to differ


def extend(model: Path, output: Path, tokens: Sequence[str], language: str | None, like: str | None) -> str:
    """Write a copy of an imported model with new tokens or a new language, and return what to tell the user.

    A token starts as the mean of the pieces that spelt it. A language starts as the one that it is `like`, or else as
    the mean of all.
    """
    folder, old = _opened(model)
    tokens = [token for token in map(str.strip, tokens) if token]
    if not (tokens or language) or (like and not language):
        raise UserError("give a --token, a file of --tokens or a --language. --like is for the last")
    known = old.bundle.hf_ids
    if language and (language in known or len(language.split()) != 1):
        raise UserError(f"--language {language} must be one word, and one that the model does not have yet")
    new = [token for token in dict.fromkeys(tokens) if token not in known]
    spellings = dict(zip(new, old.encode_words(new), strict=True))
    new_codes = []
    if language:
        new_codes.append(language)
        spellings[language] = _ids_to_start_from(old, language, like)
    if not spellings:
        raise UserError("the model has each of these tokens already")
    bundle = old.bundle.extended(new, [], new_codes) if old.languages else old.bundle.extended(new, new_codes, [])
    changes = {"tags": [*folder.card.tags, *new_codes]} if folder.card.tags else {}
    _write(folder, old, bundle, spellings, output, changes)
    message = f"Added {plural(len(spellings), 'token')} in {output}"
    if had := len(set(tokens)) - len(new):
        message += f". It had {had:,} of yours already"
    return message


def _ids_to_start_from(old: HuggingFace, language: str, like: str | None) -> list[int]:
    """Return the ids whose mean a new language's code starts as. With no other codes, they are its own pieces."""
    codes = old.languages or old.tags
    ids = _ids_by_piece(old)
    alike = [code_for(like, codes, "language")] if like else [code for code in codes if code in ids]
    return [ids[code] for code in alike] or old.encode([language])[0]


def _ids_by_piece(tokenizer: HuggingFace) -> dict[str, int]:
    return {piece: id_ for id_, piece in enumerate(tokenizer.pieces(range(len(tokenizer))))}


def trim(model: Path, data: DataSpec, output: Path) -> str:
    """Write a copy of an imported model without the tokens that `data.train` never uses, and return a message.

    The corpora are cut exactly as before. Every character stays, so other text is only cut into more pieces.
    """
    folder, old = _opened(model)
    if not (corpora := training_corpora(data)):
        raise UserError("data.train is not set: it names the corpora to trim the vocabulary to")
    used: set[int] = set()
    for corpus in corpora:
        rows = corpus.rows()
        while chunk := list(islice(rows, _ROWS_AT_ONCE)):
            sources = [with_prefix(corpus.prefix, row[0]) for row in chunk]
            used.update(*old.encode(sources), *old.encode_words(sources))
            used.update(*old.encode_targets([row[1] for row in chunk if corpus.task.target_is_text]))
    pieces = old.ordinary_pieces()
    parts = {part for id_ in used for part in _parts_of(pieces[id_])}  # BPE builds a piece out of these
    kept = [id_ for id_, piece in enumerate(pieces) if piece in parts or len(piece.lstrip(SPACE)) <= 1]
    removed = _write(folder, old, old.bundle.trimmed(old.pieces(kept)), {}, output, {})
    left = ModelFolder(output).card.vocab_size
    return f"Kept {left:,} of {len(old):,} tokens in {output}, which has {removed:,} parameters fewer"


def _parts_of(piece: str) -> Iterator[str]:
    """Return every substring of a piece, itself included."""
    return (piece[start:stop] for stop in range(1, len(piece) + 1) for start in range(stop))


def _opened(model: Path) -> tuple[ModelFolder, HuggingFace]:
    """Return a model's folder and its tokenizer. Refuse damaged weights, and a tokenizer that was not imported."""
    folder = ModelFolder.find(model)
    tokenizer = folder.tokenizer()
    if not isinstance(tokenizer, HuggingFace):
        advice = "import it again" if not folder.card.steps else "a new tag in data.train is added by itself"
        raise UserError(f"{folder.path} has a tokenizer that was not imported as transformers has it: {advice}")
    folder.weights.verify()
    return folder, tokenizer


def _write(
    folder: ModelFolder, old: HuggingFace, bundle: Bundle, spellings: dict[str, list[int]], output: Path, changes: dict
) -> int:
    """Write the model with the vocabulary of `bundle`, and return how many parameters have gone.

    `spellings` has the old ids whose mean each new token starts as, and `changes` are to the model's card. Any adapters
    are merged.
    """
    old_ids = _ids_by_piece(old)
    shapes = folder.weights.index.shapes
    tokens = [str(bundle.conventions.vocabulary[id_]) for id_ in bundle.order]
    new_shapes = {
        name: (len(tokens), *shape[1:]) if is_by_token(name) else shape
        for name, shape in shapes.items()
        if not is_factor(name)
    }

    def read(name: str, start: int, stop: int) -> np.ndarray:
        """Return a range of the new model's flattened tensor."""
        if not is_by_token(name):
            return folder.merged.read(name, start, stop)
        matrix = folder.weights.read(name).reshape(shapes[name])
        rng = np.random.default_rng(0)
        values = matrix[[old_ids.get(token, 0) for token in tokens]]
        deviation = _NOISE * matrix[:_ROWS_AT_ONCE].std()
        for id_, token in enumerate(tokens):
            if token not in old_ids:
                rows = spellings.get(token) or slice(None)
                values[id_] = matrix[rows].mean(0) + rng.normal(0, deviation, matrix.shape[1:])
        return values.ravel()[start:stop]

    def shards(parts: Iterable[tuple[str, int, int]]) -> list[TensorShard]:
        return [TensorShard(name, new_shapes[name], start, read(name, start, stop)) for name, start, stop in parts]

    with new_folder(output) as written:
        (written / TOKENIZER_FILE).write_bytes(bundle.content())
        files = (
            write_tensor_file(written, WEIGHTS, 0, number, shards(parts))
            for number, parts in enumerate(files_for(new_shapes))
        )
        write_index(written, WEIGHTS, files)
        changes |= {
            "vocab_size": len(tokens),
            "tokenizer_sha256": sha256_of_file(written / TOKENIZER_FILE),
            "lora": None,
        }
        folder.card.model_copy(update=changes).write(written / MODEL_FILE)
    return sum(int(np.prod(shapes[name]) - np.prod(shape)) for name, shape in new_shapes.items())
