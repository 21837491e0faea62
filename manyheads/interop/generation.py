"""transformers' generation settings and our `decode`, each as the other. Its lengths count a text's frame too."""

import logging
from typing import Any

from manyheads.checkpoint.model_folder import ModelCard
from manyheads.config.decode import DecodeConfig
from manyheads.config.resolved import ModelSpec

log = logging.getLogger(__name__)

_USUAL_TOKENS = 20  # in a sentence
_LONGEST = 256  # tokens in a sentence, for a model whose training is not known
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


def decode_from_hf(hf_settings: dict[str, Any], model: ModelSpec, before: int) -> dict[str, Any]:
    """Return the keys of `decode` for transformers' generation settings, and warn of any that it lacks.

    `before` counts the tokens between the start token and a target's text. What is not said keeps our default.
    """
    stated = {key: value for key, value in hf_settings.items() if value is not None}
    if lacking := [f"{key}={stated[key]}" for key, neutral in _LACKING.items() if stated.get(key, neutral) != neutral]:
        log.warning("These generation settings have no counterpart, and are left out: %s", ", ".join(lacking))
    decode = {"length_penalty_form": "power"} | {
        decode_key: stated[key] for key, decode_key in _ALIKE.items() if key in stated
    }
    if stated.get("num_beams", 1) > 1:
        decode |= {key: stated.get(key, default) for key, default in _OF_SEARCH.items()}
    if stated.get("do_sample"):
        decode |= {key: stated.get(key, default) or None for key, default in _OF_SAMPLING.items()}
    if not model.encoder_layers:
        return {"beam": 1, "max_extra_tokens": stated.get("max_new_tokens", 50)} | decode
    most = stated["max_new_tokens"] + 1 if "max_new_tokens" in stated else stated.get("max_length", 20)
    fewest = stated["min_new_tokens"] + 1 if "min_new_tokens" in stated else stated.get("min_length", 0)
    is_a_limit = most != 20 and most < model.max_positions  # older versions wrote their default of 20 into every config
    return decode | {"min_tokens": max(fewest - 1 - before, 0), "max_tokens": most - 2 - before if is_a_limit else None}


def hf_generation(card: ModelCard, before: int) -> dict[str, Any]:
    """Return the model's decoding settings as transformers' generation settings.

    `before` counts the tokens between the start token and a target's text.
    """
    decode = card.decode
    hf_settings = {key: getattr(decode, decode_key) for key, decode_key in _ALIKE.items()}
    if decode.samples:
        sampling = {"temperature": decode.temperature or 1.0, "top_k": decode.top_k or 0, "top_p": decode.top_p or 1.0}
        hf_settings |= {"do_sample": True, "num_beams": 1, **sampling}
    elif decode.beam > 1:
        hf_settings["length_penalty"] = _as_a_power(decode)
        if decode.early_stopping != "never":
            hf_settings["early_stopping"] = decode.early_stopping
    if not card.model.encoder_layers:
        return hf_settings | {
            "max_new_tokens": _most_tokens(card) if card.model.is_prompted else decode.max_extra_tokens
        }
    hf_settings["max_length"] = min(_most_tokens(card) + 2 + before, card.model.max_positions)
    if decode.min_tokens:
        hf_settings["min_length"] = decode.min_tokens + 1 + before
    return hf_settings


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
    """Return the length penalty as the power of the length that both other libraries divide by.

    For a penalty of another form, it is the power that grows as that does at a usual sentence's length.
    """
    if decode.length_penalty_form == "power":
        return decode.length_penalty
    return round(decode.length_penalty * _USUAL_TOKENS / (5 + _USUAL_TOKENS), 4)


def _most_tokens(card: ModelCard) -> int:
    """Return the most tokens that an export may write for one source.

    Neither library limits an output by its source. So unless one is set, the limit is that for the longest training
    example.
    """
    return card.decode.max_tokens or (card.longest or card.max_length or _LONGEST) + card.decode.max_extra_tokens
