"""New characters for a tokenizer of transformers.

They become ordinary pieces of its model. An added token would end the word that it stands in.
"""

import json
from collections.abc import Sequence
from typing import Any

from manyheads.data.tokenizers.bundle import DESCRIPTION, Bundle
from manyheads.data.tokenizers.sentence_piece import with_pieces

_MARIANS = "source.spm"


def with_characters(bundle: Bundle, characters: Sequence[str]) -> Bundle | None:
    """Return the bundle with these as its last pieces, or None for a kind whose class would number them otherwise."""
    model = bundle.json(DESCRIPTION).get("model", {})
    # Older files, such as t5-small's, do not name their type. Unigram lists its pieces, and BPE has merges.
    is_described = not bundle.conventions.sentence_piece and (isinstance(model.get("vocab"), list) or "merges" in model)
    if not (is_described or _MARIANS in bundle.files):
        return None
    grown = bundle.extended(characters)
    new = set(characters)
    files = {
        name: content if name.endswith(".json") else with_pieces(content, characters)
        for name, content in grown.files.items()
    }
    config = grown.json("tokenizer_config.json")
    listed = config.get("added_tokens_decoder", {})
    config["added_tokens_decoder"] = {id_: token for id_, token in listed.items() if token["content"] not in new}
    files["tokenizer_config.json"] = json.dumps(config, ensure_ascii=False).encode()
    if is_described:
        described = grown.json(DESCRIPTION)
        described["added_tokens"] = [token for token in described["added_tokens"] if token["content"] not in new]
        _list_every_token(described["model"], grown.conventions.vocabulary)
        files[DESCRIPTION] = json.dumps(described, ensure_ascii=False).encode()
    added = [token for token in grown.conventions.added if token not in new]
    return Bundle(files, grown.conventions.model_copy(update={"added": added}))


def _list_every_token(model: dict[str, Any], vocabulary: Sequence[str | None]) -> None:
    """Give the `model` of a tokenizer.json every token of the vocabulary, in place.

    The library numbers the added tokens that its model lacks after the model's own, so the model gets them all.
    """
    if "merges" in model:
        model["vocab"] = {token: id_ for id_, token in enumerate(vocabulary)}
        return
    lowest = min(score for _, score in model["vocab"])
    model["vocab"] += [[token, lowest] for token in vocabulary[len(model["vocab"]) :]]
