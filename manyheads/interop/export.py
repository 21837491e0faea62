"""`manyheads export`: write a model for another library, and hold what that library makes of it against ours."""

import gc
import sys
import tempfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import psutil
import sentencepiece

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.data.tokenizers.base import with_prefix
from manyheads.data.tokenizers.sentence_piece import SentencePiece, read_proto
from manyheads.errors import Failure, UserError
from manyheads.files import new_folder
from manyheads.interop.formats import FORMATS, nearest_family, obstacle
from manyheads.model.description import describe
from manyheads.parallel.grid import Grid
from manyheads.tasks.trained import load_trained
from manyheads.wording import plural

# The most that the tokens' log-probabilities may differ, as a share of their norm.
TOLERANCES = {"fp32": 2e-4, "fp16": 5e-3, "int8": 8e-2}
_SENTENCES = ["The dog sees a small cat.", "Two  people\u00a0(from Köln) paid\t12,50 € for it!"]
_GREEDY_TOKENS = 24


class Exported(Protocol):
    """A model in the other library, from raw text."""

    def ids(self, source: str) -> list[int]: ...

    def log_probabilities(self, source: str, target: str) -> list[float]: ...

    def greedy(self, source: str, most_tokens: int) -> list[int]: ...


class _Expected(NamedTuple):
    pairs: list[tuple[str, str]]
    log_probabilities: np.ndarray
    translations: list[str]  # of the sources, greedily


def export(model: Path, target: str, output: Path, precision: str, family_name: str | None = None) -> str:
    """Writing takes a file's worth of memory for transformers. The check takes a whole model's, for each in turn."""
    folder, library = ModelFolder.find(model), FORMATS[target]
    card = folder.card
    if family_name and target != "huggingface":
        raise UserError("--family is for --format huggingface")
    if target == "huggingface" and precision != "fp32":
        raise UserError("--precision is for CTranslate2: transformers takes its dtype as it loads a model")
    if reason := obstacle(target, card.task, card.tokenizer, card.model, family_name):
        raise UserError(reason)
    if not find_spec(library.PACKAGE):
        raise UserError(f"this export needs {library.PACKAGE}: pip install {library.PACKAGE}")
    write = (
        partial(library.write, nearest_family(card.model, family_name)) if target == "huggingface" else library.write
    )
    size, free = 4 * describe(card.model, card.vocab_size).parameter_count(), psutil.virtual_memory().available
    if size > free and target == "ctranslate2":
        raise UserError(
            f"CTranslate2 writes a model whole, which takes {size / 2**30:.0f} GiB, and {free / 2**30:.0f} are free"
        )
    folder.weights.verify()

    with new_folder(output) as written:
        write(folder, _standalone_tokenizer(folder.tokenizer_file), written, precision)
        caveat, verdict = (
            "",
            f"It was not checked, which takes {size / 2**30:.0f} GiB of memory: {free / 2**30:.0f} are free.",
        )
        if size <= free:
            gc.collect()  # models have cycles, and one must go before the next comes
            expected = _ours(folder)
            gc.collect()
            theirs = library.Loaded(written)
            caveat, verdict = _check_tags(folder, theirs), _check(folder, expected, theirs, precision)
    prefix = f"\nPut this before each source: {card.prefix}" if card.prefix else ""
    return f"Exported to {output}. {verdict}{caveat}{prefix}"


def _standalone_tokenizer(path: Path) -> bytes:
    """With a rule that makes all white space a space, which manyheads does outside SentencePiece."""
    proto = read_proto(path)
    if not proto.normalizer_spec.precompiled_charsmap:
        spaces = [code for code in range(sys.maxunicode) if chr(code).isspace() and code != ord(" ")]
        with tempfile.NamedTemporaryFile("w") as rules:
            rules.write("".join(f"{code:X}\t20\n" for code in spaces))
            rules.flush()
            sentencepiece.set_min_log_level(2)
            rule = sentencepiece.SentencePieceNormalizer(rule_tsv=rules.name).serialized_model_proto()
        proto.normalizer_spec.precompiled_charsmap = type(proto).FromString(rule).normalizer_spec.precompiled_charsmap
    return proto.SerializeToString()


def _check_tags(folder: ModelFolder, theirs: Exported) -> str:
    """Every tag must be cut as we cut it. Returns a caveat if added tokens are not, since most text has none."""
    ours = SentencePiece(folder.tokenizer_file)

    def differs(text: str) -> bool:
        return theirs.ids(text) != ours.encode([text])[0]

    for tag in dict.fromkeys([*folder.card.tags, *ours.tags]):
        if any(differs(with_prefix(prefix, f"{tag} {_SENTENCES[0]}")) for prefix in {None, folder.card.prefix}):
            raise Failure(f"the exported tokenizer does not read the tag {tag} as ours does, so nothing was exported")
    if not (tokens := [token for token in ours.added_tokens if differs(f"a {token} b{token}c")]):
        return ""
    return (
        f"\nIts tokenizer treats the spaces around {plural(len(tokens), 'added token')}, such as {tokens[0]}, "
        "differently from ours. Cut a text at each, and encode the parts between them one by one."
    )


def _ours(folder: ModelFolder) -> _Expected:
    """On plain sentences, and on random pieces of the model's own vocabulary, whatever its languages."""
    ours = replace(load_trained([folder], Grid(), "fp32").ensemble, is_quiet=True)
    tokenizer = SentencePiece(folder.tokenizer_file)
    ordinary = tokenizer.ordinary_ids
    rng, room = np.random.default_rng(0), folder.card.model.max_positions - 1
    texts = [*_SENTENCES, *(tokenizer.decode(rng.choice(ordinary, length).tolist()) for length in (1, 5, 15, 40))]
    for token in tokenizer.added_tokens:  # `_check_tags` tries those
        texts = [text.replace(token, " ") for text in texts]
    sources = [with_prefix(folder.card.prefix, text) for text in texts]
    sources = [text for text, ids in zip(sources, tokenizer.encode(sources), strict=True) if 0 < len(ids) <= room]
    pairs = list(zip(sources, sources[1:] + sources[:1], strict=True))
    decode = folder.card.decode.searching(1).model_copy(update={"max_extra_tokens": _GREEDY_TOKENS})
    translations = [best.text for (best,) in ours.translate(sources, decode)]
    return _Expected(pairs, np.concatenate(ours.log_probabilities(pairs, decode)), translations)


def _check(folder: ModelFolder, ours: _Expected, theirs: Exported, precision: str) -> str:
    pairs, expected, translations = ours

    found = np.concatenate([theirs.log_probabilities(*pair) for pair in pairs])
    if found.shape != expected.shape:
        raise Failure("the exported tokenizer cuts text differently from ours, so nothing was exported")
    difference = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    if not difference <= TOLERANCES[precision]:
        raise Failure(
            f"the exported model's log-probabilities differ from ours by {difference:.1e}, and {precision} allows "
            f"{TOLERANCES[precision]:.0e}, so nothing was exported"
        )
    verdict = f"On {len(expected)} tokens its log-probabilities are within {difference:.1e} of ours"
    if precision != "fp32":
        return f"{verdict}."
    tokenizer, sources = SentencePiece(folder.tokenizer_file), [source for source, _ in pairs]
    room = folder.card.model.max_positions - 1
    for source, ids, translation in zip(sources, tokenizer.encode(sources), translations, strict=True):
        if tokenizer.decode(theirs.greedy(source, min(len(ids) + _GREEDY_TOKENS, room))) != translation:
            raise Failure(f"the exported model translates {source!r} differently from ours, so nothing was exported")
    return f"{verdict}, and its {len(sources)} greedy translations are ours."
