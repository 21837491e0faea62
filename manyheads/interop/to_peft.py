"""LoRA's adapters as PEFT has them, for the model that was fine-tuned as transformers has that."""

import json
import tempfile
from pathlib import Path

import numpy as np

from manyheads.checkpoint.model_folder import ModelCard, ModelFolder
from manyheads.checkpoint.tensors import save_arrays
from manyheads.interop import to_transformers
from manyheads.interop.families.base import Family, head_of
from manyheads.interop.weights import Weights
from manyheads.parallel.names import HEADS

_TASK_TYPES = {  # none for answers: with QUESTION_ANS, PEFT drops the token types
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "CausalLM": "CAUSAL_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
}
_PREFIX = "base_model.model."


def obstacle(family: Family, card: ModelCard) -> str | None:
    """Return why this model cannot be exported as an adapter of PEFT, or None if it can."""
    merged = "export it merged, with --format huggingface"
    if not card.lora:
        return f"this model has no adapters, since it was trained without train.lora: {merged}"
    if card.lora.also:
        return f"train.lora.also has changed more than the adapters: {merged}"
    if card.model.origin not in family.model_types:
        return f"an adapter is for an imported model in its own class: {merged}"
    return None


def write(family: Family, folder: ModelFolder, output: Path) -> None:
    """Write a model's LoRA factors, and any head that was trained with them, into `output` as an adapter of PEFT."""
    card = folder.card
    weights = Weights(folder, merges=False)
    assert card.lora
    factors = family.hf_factors(weights)
    tensors = {}
    for module, (a, b) in factors.items():
        tensors[f"{module}.lora_A.weight"] = a
        tensors[f"{module}.lora_B.weight"] = b
    heads = {family.hf_name(card.model, name): weights[name] for name in weights.names if name.startswith(HEADS)}
    heads = {family.head_names(card.task).get(name, name): values for name, values in heads.items()}
    arrays = {_PREFIX + name: np.ascontiguousarray(values) for name, values in (tensors | heads).items()}
    save_arrays(arrays, output / "adapter_model.safetensors", {"format": "pt"})
    ranks = {module: len(a) for module, (a, _) in factors.items() if len(a) != card.lora.rank}
    head_modules = {"classifier" if name.startswith("classifier") else name.rpartition(".")[0] for name in heads}
    config = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(head_of(card.task, card.model)),
        "r": card.lora.rank,
        "lora_alpha": card.lora.scale * card.lora.rank,
        "rank_pattern": ranks,
        "alpha_pattern": {module: card.lora.scale * rank for module, rank in ranks.items()},
        "target_modules": sorted(factors),
        "modules_to_save": sorted(head_modules) or None,
        "fan_in_fan_out": family.is_transposed,
        "inference_mode": True,
    }
    (output / "adapter_config.json").write_text(json.dumps(config, indent=1))


def loaded(family: Family, folder: ModelFolder, adapter: Path) -> to_transformers.TransformersModel:
    """Return an exported adapter as PEFT loads it onto the frozen weights, which it was trained from."""
    from peft import PeftModel

    with tempfile.TemporaryDirectory(dir=adapter) as base:
        to_transformers.write(family, folder, Path(base), merges=False)
        exported = to_transformers.TransformersModel(family, folder.card, Path(base))
    exported.model = PeftModel.from_pretrained(exported.model, adapter)
    return exported
