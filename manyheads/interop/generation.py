"""transformers' generation settings and our `decode`, each as the other. Its lengths count a text's frame too."""

import logging
from typing import Any

from manyheads.checkpoint.model_folder import ModelCard
from manyheads.config.decode import DecodeConfig
from manyheads.config.resolved import ModelSpec

log = logging.getLogger(__name__)

_USUAL_TOKENS, _LONGEST = 20, 256  # in a sentence; the second for a model whose training is not known
_ALIKE = {"num_beams": "beam", "no_repeat_ngram_size": "no_repeat_ngram"}
_OF_SEARCH = {"length_penalty": 1.0, "early_stopping": False}  # with its defaults
_OF_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
_LACKING = {
    "repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "typical_p": 1,
    "min_p": 0,
}


def our_decode(theirs: dict[str, Any], model: ModelSpec, before: int) -> dict[str, Any]:
    """`before` counts the tokens between the start token and a target's text. What is not said keeps our default."""
    given = {key: value for key, value in theirs.items() if value is not None}
    if lacking := [f"{key}={given[key]}" for key, neutral in _LACKING.items() if given.get(key, neutral) != neutral]:
        log.warning("These generation settings have no counterpart, and are left out: %s", ", ".join(lacking))
    decode = {"length_penalty_form": "power"} | {ours: given[key] for key, ours in _ALIKE.items() if key in given}
    if given.get("num_beams", 1) > 1:
        decode |= {key: given.get(key, default) for key, default in _OF_SEARCH.items()}
    if given.get("do_sample"):
        decode |= {key: given.get(key, default) or None for key, default in _OF_SAMPLING.items()}
    if not model.encoder_layers:
        return {"beam": 1, "max_extra_tokens": given.get("max_new_tokens", 50)} | decode
    most = given["max_new_tokens"] + 1 if "max_new_tokens" in given else given.get("max_length", 20)
    fewest = given["min_new_tokens"] + 1 if "min_new_tokens" in given else given.get("min_length", 0)
    is_a_limit = most != 20 and most < model.max_positions  # older versions wrote their default of 20 into every config
    return decode | {"min_tokens": max(fewest - 1 - before, 0), "max_tokens": most - 2 - before if is_a_limit else None}


def their_generation(card: ModelCard, before: int) -> dict[str, Any]:
    decode = card.decode
    theirs = {key: getattr(decode, ours) for key, ours in _ALIKE.items()}
    if decode.samples:
        sampling = {"temperature": decode.temperature or 1.0, "top_k": decode.top_k or 0, "top_p": decode.top_p or 1.0}
        theirs |= {"do_sample": True, "num_beams": 1, **sampling}
    elif decode.beam > 1:
        theirs["length_penalty"] = _as_a_power(decode)
        theirs |= {} if decode.early_stopping == "never" else {"early_stopping": decode.early_stopping}
    if not card.model.encoder_layers:
        return theirs | {"max_new_tokens": decode.max_extra_tokens}
    theirs["max_length"] = min(_most_tokens(card) + 2 + before, card.model.max_positions)
    return theirs | ({"min_length": decode.min_tokens + 1 + before} if decode.min_tokens else {})


def ctranslate2_options(card: ModelCard, never_written: list[str]) -> dict[str, Any]:
    """Return the model's decoding settings as the options of `translate_batch`, which has no file for them."""
    decode = card.decode
    options = {
        "beam_size": decode.beam,
        "length_penalty": _as_a_power(decode),
        "no_repeat_ngram_size": decode.no_repeat_ngram,
        "min_decoding_length": max(decode.min_tokens, 1),
        "max_decoding_length": min(_most_tokens(card), card.model.max_positions - 1),
        "max_input_length": card.model.max_positions,
        "suppress_sequences": [[piece] for piece in never_written],
    }
    if decode.samples:
        options |= {"beam_size": 1, "sampling_temperature": decode.temperature or 1.0}
        options |= {"sampling_topk": decode.top_k or 0, "sampling_topp": decode.top_p or 1.0}
    return options


def _as_a_power(decode: DecodeConfig) -> float:
    """Both libraries divide by a power of the length. This one grows as our penalty does, at a sentence's length."""
    if decode.length_penalty_form == "power":
        return decode.length_penalty
    return round(decode.length_penalty * _USUAL_TOKENS / (5 + _USUAL_TOKENS), 4)


def _most_tokens(card: ModelCard) -> int:
    """Neither library limits an output by its source. So the limit is that for the longest training example."""
    return card.decode.max_tokens or (card.longest or card.max_length or _LONGEST) + card.decode.max_extra_tokens
