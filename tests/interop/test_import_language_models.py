"""Llama and its kin against transformers' own classes, with random weights; and SmolLM2, from the hub."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from support.harness import manyheads, plan, refused, tensors
from support.language_models import FAMILIES, SIZES, load_theirs, write_tokenizer

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.decode import DecodeConfig
from manyheads.data.examples import Examples, Sentences
from manyheads.interop.weights import hf_order
from manyheads.parallel.grid import Grid
from manyheads.tasks.trained import load_trained

TEXTS = ["The dog sees a small cat, and the old man sees two big dogs.", "Köln: 12,50 €!", "The woman has a book"]


def assert_same_model(theirs, ours):
    """Ids, logits and greedy output."""
    model, tokenizer = load_theirs(theirs)
    task, ensemble = load_trained([ModelFolder(ours)], Grid(), "fp32")
    order = np.array(hf_order(task.tokenizer))
    decode = DecodeConfig(beam=1, max_extra_tokens=12, max_tokens=12)
    for text, (written, _) in zip(TEXTS, task.predict(ensemble, TEXTS, decode), strict=True):
        (ids,) = task.tokenizer.encode([text])
        framed = Sentences.from_ids([ids], task.frame)
        given = tokenizer(text, return_tensors="pt").input_ids
        assert order[framed.tokens].tolist() == given[0].tolist()
        has_encoder = model.config.is_encoder_decoder
        examples = (
            Examples(framed, Sentences.from_ids([ids]))
            if has_encoder
            else Examples.from_targets(Sentences.from_ids([ids]))
        )
        start = tokenizer.bos_token_id if task.frame.before else tokenizer.eos_token_id
        shifted = torch.tensor([[start, *order[ids]]])
        with torch.no_grad():
            expected = (model(given, decoder_input_ids=shifted) if has_encoder else model(shifted)).logits[0]
        np.testing.assert_allclose(ensemble.logits(examples, decode), expected[:, order], atol=1e-4)
        never = order[task.tokenizer.never_written].tolist() or None
        greedy = model.generate(
            given, max_new_tokens=12, num_beams=1, eos_token_id=tokenizer.eos_token_id, suppress_tokens=never
        )[0]
        new = [id_ for id_ in greedy[1 if has_encoder else given.shape[1] :].tolist()]
        assert written == task.tokenizer.decode(np.argsort(order)[new].tolist())


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_the_same_model_here_and_comes_back_as_it_was(language_model, family):
    theirs, ours = language_model(family)
    assert_same_model(theirs, ours)
    if family == "qwen2":  # AutoTokenizer takes Qwen 2's own class whatever is asked for, which cuts in another way
        manyheads("export", ours, "--format", "huggingface", "--output", "back", before=without_the_check)
    else:
        assert "are within" in manyheads("export", ours, "--format", "huggingface", "--output", "back").out
    np.testing.assert_equal(load_file("back/model.safetensors"), load_file(theirs / "model.safetensors"))
    assert_same_model(Path("back"), ours)


def without_the_check():
    from manyheads.interop import export

    export.free_memory = lambda: 0


@pytest.mark.hub
def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    manyheads("import", name, "--output", "ours")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.save_pretrained("theirs")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained("theirs")
    assert_same_model(Path("theirs"), Path("ours"))
    manyheads("export", "ours", "--format", "huggingface", "--output", "back")
    np.testing.assert_equal(load_file("back/model.safetensors"), load_file("theirs/model.safetensors"))


def test_of_a_gemma_3_that_sees_pictures_the_language_model_is_taken(language_model):
    theirs, ours = language_model("gemma3_text")
    text, _ = load_theirs(theirs)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision | {"image_size": 32})
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained("whole")
    write_tokenizer(Path("whole"), None, adds_start=True)
    manyheads("import", "whole", "--output", "text")
    np.testing.assert_equal(tensors(Path("text")), tensors(ours))
    assert ModelFolder(Path("text")).card.model == ModelFolder(ours).card.model


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "rope_type=yarn"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight is not its"),
        ("qwen3", {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ("t5gemma", {"decoder": SIZES | {"hidden_size": 64}}, "beside another stack's"),
    ],
)
def test_what_would_be_another_model_here_is_refused(language_model, family, change, message):
    shutil.copytree(language_model(family)[0], "theirs")
    config = Path("theirs/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert message in refused("import", "theirs", "--output", "ours")


def write_llama_3(size):
    """The sizes that Meta has published for Llama 3.1."""
    width, inner, layers, heads = {"8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64)}[size]
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "rope_theta": 5e5}
    config |= {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    config |= {"num_attention_heads": heads, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    config |= {"rope_scaling": scaling | {"original_max_position_embeddings": 8192}}
    Path("config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("size", "parameters"), [("8b", 8_030_261_248), ("70b", 70_553_706_496)])
def test_a_config_json_is_enough_for_a_plan(size, parameters):
    write_llama_3(size)
    planned = plan("config.json", "--gpus", 64, "--gpu", "h100")
    assert planned["parameters"] == parameters and planned["layouts"]


def test_and_for_a_rehearsal_of_preferences_with_adapters():
    write_llama_3("70b")
    settings = ["task=instruction", "train.loss=dpo", "train.lora.rank=8", "train.batch_tokens=4096"]
    assert (
        "passed" in manyheads("rehearse", ".", *settings, "parallel.tensor=8", "parallel.pipeline=10", "--rank", 79).out
    )
