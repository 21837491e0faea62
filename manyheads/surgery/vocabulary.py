"""`manyheads extend` and `trim`: an imported model with another vocabulary, and its matrices' rows to match."""

from collections.abc import Iterator, Sequence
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
    """A token starts as the mean of the pieces that spelt it. A language starts as another, or as the mean of all."""
    folder, old = _opened(model)
    tokens, codes = [token for token in map(str.strip, tokens) if token], old.languages or old.tags
    if not (tokens or language) or (like and not language):
        raise UserError("give a --token, a file of --tokens or a --language. --like is for the last")
    known = old.bundle.their_ids
    if language and (language in known or len(language.split()) != 1):
        raise UserError(f"--language {language} must be one word, and one that the model does not have yet")
    new = [token for token in dict.fromkeys(tokens) if token not in known]
    spellings, added = dict(zip(new, old.encode_words(new), strict=True)), [language] if language else []
    for code in added:
        ids = {piece: id_ for id_, piece in enumerate(old.pieces(range(len(old))))}
        alike = [code_for(like, codes, "language")] if like else [each for each in codes if each in ids]
        spellings[code] = [ids[each] for each in alike] or old.encode([code])[0]
    if not spellings:
        raise UserError("the model has each of these tokens already")
    bundle = old.bundle.extended(new, *(([], added) if old.languages else (added, [])))
    changes = {"tags": [*folder.card.tags, *added]} if folder.card.tags else {}
    _write(folder, old, bundle, spellings, output, changes)
    had = len(set(tokens)) - len(new)
    return f"Added {plural(len(spellings), 'token')} in {output}" + (
        f". It had {had:,} of yours already" if had else ""
    )


def trim(model: Path, data: DataSpec, output: Path) -> str:
    """The corpora are cut exactly as before. Every character stays, so other text is only cut into more pieces."""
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
    return (piece[start:stop] for stop in range(1, len(piece) + 1) for start in range(stop))


def _opened(model: Path) -> tuple[ModelFolder, HuggingFace]:
    folder = ModelFolder.find(model)
    if not isinstance(tokenizer := folder.tokenizer(), HuggingFace):
        advice = "import it again" if not folder.card.steps else "a new tag in data.train is added by itself"
        raise UserError(f"{folder.path} has a tokenizer that was not imported as transformers has it: {advice}")
    folder.weights.verify()
    return folder, tokenizer


def _write(
    folder: ModelFolder, old: HuggingFace, bundle: Bundle, spellings: dict[str, list[int]], output: Path, changes: dict
) -> int:
    """Any adapters are merged. Returns how many parameters have gone."""
    old_ids, shapes = {piece: id_ for id_, piece in enumerate(old.pieces(range(len(old))))}, folder.weights.index.shapes
    tokens = [str(bundle.conventions.vocabulary[id_]) for id_ in bundle.order]
    new_shapes = {
        n: (len(tokens), *each[1:]) if is_by_token(n) else each for n, each in shapes.items() if not is_factor(n)
    }

    def read(name: str, start: int, stop: int) -> np.ndarray:
        if not is_by_token(name):
            return folder.merged.read(name, start, stop)
        matrix, rng = folder.weights.read(name).reshape(shapes[name]), np.random.default_rng(0)
        values, deviation = matrix[[old_ids.get(token, 0) for token in tokens]], _NOISE * matrix[:_ROWS_AT_ONCE].std()
        for id_, token in ((id_, token) for id_, token in enumerate(tokens) if token not in old_ids):
            values[id_] = matrix[spellings.get(token) or slice(None)].mean(0) + rng.normal(
                0, deviation, matrix.shape[1:]
            )
        return values.ravel()[start:stop]

    with new_folder(output) as written:
        (written / TOKENIZER_FILE).write_bytes(bundle.content())
        files = (
            write_tensor_file(
                written, WEIGHTS, 0, number, [TensorShard(n, new_shapes[n], a, read(n, a, b)) for n, a, b in parts]
            )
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
