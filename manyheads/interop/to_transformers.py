"""A model as one of transformers' own, in the files of a model family."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from manyheads.checkpoint.model_folder import ModelCard, ModelFolder
from manyheads.checkpoint.tensors import FILE_BYTES, save_arrays
from manyheads.config.resolved import DataSpec
from manyheads.data.tokenizers.base import EOS, START_TOKENS, Frame, Tokenizer
from manyheads.data.tokenizers.chat import own_template
from manyheads.data.tokenizers.hugging_face import HuggingFace
from manyheads.data.tokenizers.prompted import Prompted
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.errors import UserError
from manyheads.interop.check import Example
from manyheads.interop.families.base import OWN_KEY, Family, HfConfig, head_of
from manyheads.interop.families.remote_code import MODELING, OWN_TOKENIZER, TOKENIZATION, RemoteCode
from manyheads.interop.generation import hf_generation
from manyheads.interop.to_hf_tokenizer import special_ids, tokenizer_files
from manyheads.interop.weights import Weights, hf_order
from manyheads.tasks.trained import resolved_model

_CARRIED = {
    "task",
    "labels",
    "max_length",
    "decode",
    "source_lang",
    "target_lang",
    "prefix",
    "prompt",
    "chat",
    "tags",
    "precision",
    "longest",
}
_CODE = Path(__file__).with_name("remote_code")


def write(family: Family, folder: ModelFolder, output: Path, merges: bool = True) -> None:
    """Write a model into `output` as transformers saves one of this family. `merges` adds any adapters to it."""
    card = folder.card
    tokenizer = folder.tokenizer()
    has_code = isinstance(family, RemoteCode)
    _save_shards(family.hf_tensors(Weights(folder, merges)), output)
    config = _config(family, folder, tokenizer)
    files = tokenizer_files(tokenizer, card, has_code)
    if card.model.decoder_layers:
        tokens = _decoding_tokens(card, tokenizer)
        config |= {key: id_ for key, id_ in tokens.items() if key in config}
        before = len(tokenizer.between(*tokenizer.some_languages).frame("target").before)
        files["generation_config.json"] = json.dumps(tokens | hf_generation(card, before), indent=1).encode()
    if has_code:
        modules = [MODELING, TOKENIZATION] if isinstance(tokenizer, SentencePiece) else [MODELING]
        files |= {f"{module}.py": (_CODE / f"{module}.py").read_bytes() for module in modules}
        files[OWN_TOKENIZER] = folder.tokenizer_file.read_bytes()
    files["config.json"] = json.dumps(config, indent=1).encode()
    for name, content in files.items():
        (output / name).write_bytes(content)


def _config(family: Family, folder: ModelFolder, tokenizer: Tokenizer) -> HfConfig:
    """Return the model's config.json: the family's keys, any labels, and what an import needs of the model's card."""
    card = folder.card
    config = family.model_to_hf(card.model, head_of(card.task, card.model), special_ids(tokenizer))
    config = family.with_vocab_size(config, card.vocab_size)
    carried = _CARRIED | {"tokenizer"} if isinstance(family, RemoteCode) else _CARRIED
    config[OWN_KEY] = card.model_dump(mode="json", include=carried)
    if card.labels:
        config["id2label"] = dict(enumerate(card.labels))
        config["label2id"] = {label: id_ for id_, label in enumerate(card.labels)}
    if card.model.word_positions:
        marks = resolved_model(folder).word_marks
        order = hf_order(tokenizer)
        config["word_marks"] = {"source": sorted(order[id_] for id_ in marks.source), "target": list(marks.target)}
    return config


def _decoding_tokens(card: ModelCard, tokenizer: Tokenizer) -> HfConfig:
    """Return the generation settings that name tokens: those that start and end a text, and those never written.

    A model of many languages is left to be told its target's, unless it has one of its own.
    """
    order: Any = range(len(card.labels)) if card.labels else hf_order(tokenizer)
    ids = {role: order[id_] for role, id_ in START_TOKENS.items() if card.labels or role in special_ids(tokenizer)}
    tokens: HfConfig = {f"{role}_token_id": id_ for role, id_ in ids.items()}
    tokens["suppress_tokens"] = [order[id_] for id_ in (range(EOS) if card.labels else tokenizer.never_written)] or None
    if not card.model.encoder_layers:
        return tokens | _ends_of_a_chat(tokenizer)
    is_settled = not card.labels and (card.target_lang or not tokenizer.languages)
    before, end = tokenizer.between(card.source_lang, card.target_lang).frame("target") if is_settled else Frame()
    tokens["decoder_start_token_id"] = ids.get(card.model.start_token, order[end[-1]])
    tokens["begin_suppress_tokens"] = [ids["eos"]]
    if before:
        tokens["forced_bos_token_id"] = order[before[0]]
    return tokens


def _ends_of_a_chat(tokenizer: Tokenizer) -> HfConfig:
    """Return `eos_token_id` with the token that ends the assistant's turn, if that is not the end token."""
    if not (isinstance(tokenizer, HuggingFace) and own_template(tokenizer.bundle)):
        return {}
    with suppress(UserError):  # a template that does not work here is still handed back
        chat = Prompted(tokenizer.path, DataSpec.model_construct(chat=True, is_for_a_decoder_alone=True))
        (end,) = chat.frame("target").end
        if end != EOS:
            return {"eos_token_id": [hf_order(tokenizer)[id_] for id_ in (EOS, end)]}
    return {}


def _save_shards(tensors: Iterable[tuple[str, np.ndarray]], output: Path) -> None:
    """Write named tensors to one safetensors file or, if they are too large, to several with an index."""
    files: dict[str, str] = {}
    pending: dict[str, np.ndarray] = {}

    def flush() -> None:
        path = output / f"model-{len(set(files.values())) + 1:05d}.safetensors"
        save_arrays(pending, path, {"format": "pt"})
        files.update(dict.fromkeys(pending, path.name))
        pending.clear()

    for name, values in tensors:
        if sum(held.nbytes for held in pending.values()) > 4 * FILE_BYTES:
            flush()
        pending[name] = np.ascontiguousarray(values)
    flush()
    names = set(files.values())
    if len(names) == 1:
        (output / names.pop()).rename(output / "model.safetensors")
    else:
        (output / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


class TransformersModel:
    """An export as transformers loads it, for the check. See `Exported` for its methods.

    The only code that it trusts is the modelling file that has just been written.
    """

    def __init__(self, family: Family, card: ModelCard, folder: Path) -> None:
        logging.getLogger("torchao").setLevel(logging.ERROR)  # transformers imports it, and it warns of GPU kernels
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self._head = head_of(card.task, card.model)
        options = {"trust_remote_code": (folder / f"{MODELING}.py").exists()}
        kernel = {"attn_implementation": "eager"} if card.model.attention_cap else {}  # its default leaves the cap out
        self.model = getattr(transformers, f"AutoModelFor{self._head}").from_pretrained(folder, **options, **kernel)
        self.caveat = family.mend(self.model)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        if getattr(self._tokenizer, "tgt_lang", "") is None:  # M2M100's cuts no target until it is told one
            self._tokenizer.tgt_lang = self._tokenizer.src_lang

    def ids(self, text: str, is_target: bool) -> list[int]:
        argument = "text_target" if is_target else "text"
        return self._tokenizer(**{argument: text}, add_special_tokens=False).input_ids

    @torch.no_grad()
    def log_probabilities(self, example: Example) -> list[float]:
        source = torch.tensor([example.source])
        target = torch.tensor([example.target])
        if self._head == "Seq2SeqLM":
            logits = self.model(input_ids=source, decoder_input_ids=target).logits
        elif self._head == "QuestionAnswering":
            answer = self.model(input_ids=source)
            logits = torch.stack([answer.start_logits, answer.end_logits], 2)
        else:
            logits = self.model(input_ids=source if example.source else target).logits
        rows = logits.log_softmax(-1).flatten(0, -2)
        return rows.gather(1, torch.tensor(example.labels)[:, None]).flatten().tolist()

    def greedy(self, source: list[int], opening: list[int], most_tokens: int) -> list[int]:
        inputs = {"input_ids": torch.tensor([source]), "attention_mask": torch.ones(1, len(source), dtype=torch.long)}
        options: HfConfig = {"num_beams": 1, "do_sample": False, "min_length": 0, "no_repeat_ngram_size": 0}
        if not opening:  # a decoder alone goes on from the source
            written = self.model.generate(**inputs, **options, min_new_tokens=1, max_new_tokens=most_tokens)
            return written[0, len(source) :].tolist()
        options["decoder_start_token_id"] = opening[0]
        options["forced_bos_token_id"] = opening[1] if len(opening) > 1 else None
        return self.model.generate(**inputs, **options, max_new_tokens=len(opening) - 1 + most_tokens)[0].tolist()
