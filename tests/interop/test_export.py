"""Exports, used as their libraries' own manuals use a model."""

import json
import sys
from pathlib import Path

import ctranslate2
import numpy as np
import pytest
import sentencepiece
from support.harness import Command, manyheads, pairs_in, refused, tensors
from support.parity import assert_same_logits, generated
from support.their_models import load
from support.toy import LARGE_OPTIONS, write_random_model
from support.toy_tasks import write_task
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from manyheads import Predictor, Translator
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.interop import weights

EXTRA_TOKENS = 50  # a model this small may repeat itself without end
T5_LIKE = {"norm": "pre", "norm_type": "rms", "positions": "relative", "bias": False, "activation": "swiglu"}


@pytest.fixture(scope="module")
def post_norm(unbroken):
    return unbroken(
        "train.steps=120", "optimizer.lr=0.01", "model.dropout=0", "train.validate_every=0", "train.checkpoint_every=0"
    )


def in_transformers(folder, sources):
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(sources, padding=True, return_tensors="pt")
    written = model.generate(**inputs, num_beams=1, max_length=100)
    limits = inputs.attention_mask.sum(1) + EXTRA_TOKENS  # the source's end token counts for the output's start token
    return [tokenizer.decode(ids[:limit], skip_special_tokens=True) for ids, limit in zip(written, limits, strict=True)]


def in_ctranslate2(folder, sources):
    pieces = sentencepiece.SentencePieceProcessor(model_file=f"{folder}/tokenizer.model")
    inputs = pieces.encode(sources, out_type=str)
    results = zip(ctranslate2.Translator(folder).translate_batch(inputs, beam_size=1), inputs, strict=True)
    return [pieces.decode(result.hypotheses[0][: len(source) + EXTRA_TOKENS]) for result, source in results]


@pytest.mark.parametrize("model", ["trained", "post_norm"])
@pytest.mark.parametrize(("target", "translate"), [("huggingface", in_transformers), ("ctranslate2", in_ctranslate2)])
def test_trained_models_give_the_same_greedy_translations_from_raw_text(request, small, model, target, translate):
    run = request.getfixturevalue(model)
    manyheads("export", run, "--format", target, "--output", "out")
    sources = [source.replace(" ", "\u00a0 \t", 1) for source, _ in pairs_in(small.parent / "test")]
    expected = Translator(run, precision="fp32", beam=1, max_extra_tokens=EXTRA_TOKENS).translate(sources, as_is=True)
    assert [" ".join(text.split()) for text in translate("out", sources)] == expected
    assert len(set(expected)) > 5
    assert not any("auto_map" in path.read_text() for path in Path("out").glob("*.json"))


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("huggingface", {"activation": "gelu", "scale_attention": False, "bias": False}),
        ("huggingface", {"norm": "pre", "positions": "learned", "activation": "swish", "scale_embeddings": False}),
        ("huggingface", T5_LIKE),
        ("ctranslate2", {"positions": "learned", "activation": "gelu", "tie_embeddings": False, "d_k": 6, "d_v": 6}),
        ("ctranslate2", {"norm": "pre", "positions": "rotary", "activation": "swiglu"}),
        ("ctranslate2", {"positions": "rotary", "norm_type": "rms", "activation": "geglu", "scale_output": True}),
        ("ctranslate2", {"positions": "relative", "activation": "swish"}),
        ("ctranslate2", LARGE_OPTIONS | {"qk_norm": "self"}),
        ("ctranslate2", LARGE_OPTIONS | {"qk_norm": "self", "heads": 4, "kv_heads": 2}),
        ("ctranslate2", LARGE_OPTIONS | {"qk_norm": "self", "heads": 4, "kv_heads": 1}),
        ("ctranslate2", {"heads": 4, "kv_heads": 2, "attention_bias": True, "qk_norm": "self"}),
        ("ctranslate2", {"heads": 4, "kv_heads": 1}),
    ],
    ids=str,
)
def test_the_options_that_a_target_can_express_pass_its_check(small, target, options):
    write_random_model(Path("model"), small.parent / "data/tokenizer.model", **options)
    said = manyheads("export", "model", "--format", target, "--output", "out").out
    assert "greedy translations are ours" in said and "modelling file" not in said
    if target == "huggingface":
        manyheads("import", "out", "--output=back")
        ours, back = (
            Translator(name, precision="fp32").score([("The dog.", "Der 🐕 bellt.")]) for name in ("model", "back")
        )
        assert back == [pytest.approx(ours[0], abs=1e-3)]


ENCODER = {"decoder_layers": 0, "positions": "learned", "token_types": 2, "embedding_norm": True, "output_bias": True}
SPARSE = {"window": 2, "global_tokens": 1, "random_blocks": 2, "block_size": 3}
EXPERTS = {"experts": 3, "experts_per_token": 2, "shared_experts": 1, "expert_scale": 0.8, "attention_bias": True}
WITH_A_MODELLING_FILE = {
    "rotary": ("translation", LARGE_OPTIONS | {"kv_heads": 1, "d_v": 5, "tie_embeddings": False}),
    "self norms": ("translation", LARGE_OPTIONS | {"qk_norm": "self"}),
    "experts": ("translation", T5_LIKE | EXPERTS | SPARSE | {"scale_output": True, "scale_attention": False}),
    "language": ("language_modeling", {"encoder_layers": 0, "experts": 2, "sinusoids": "fairseq"} | SPARSE),
    "masked": ("masked_language_modeling", ENCODER | {"output_transform": "masked", "activation": "gelu_tanh"}),
    "classifier": ("classification", {"decoder_layers": 0, "labels": 3}),
    "tagger": ("tagging", ENCODER | {"labels": 3, "norm_eps": 0.01}),
}


@pytest.mark.parametrize("case", WITH_A_MODELLING_FILE)
def test_a_model_that_no_class_fits_carries_its_own_and_imports_again(small, case):
    task, options = WITH_A_MODELLING_FILE[case]
    write_random_model(Path("model"), small.parent / "data/tokenizer.model", task, **options)
    assert "trust_remote_code=True" in manyheads("export", "model", "--format=huggingface", "--output=out").out
    model, tokenizer = load("out", trust_remote_code=True)
    pairs = pairs_in(small.parent / "test")[:3]
    assert_same_logits("model", model, tokenizer, pairs)
    if model.can_generate():  # padded, and by a beam
        tokenizer.padding_side = "right" if task == "translation" else "left"
        sources = [source for source, _ in pairs]
        search = {"num_beams": 2, "max_new_tokens": 6}
        together = model.generate(**tokenizer(sources, padding=True, return_tensors="pt"), **search)
        texts = [" ".join(text.split()) for text in tokenizer.batch_decode(together, skip_special_tokens=True)]
        assert texts == generated(model, tokenizer, sources, use_cache=False, **search)
    for saved in (model, tokenizer):
        saved.save_pretrained("saved")
    for folder in ("out", "saved"):
        manyheads("import", folder, f"--output={folder}-back")
        np.testing.assert_equal(tensors(Path(f"{folder}-back")), tensors(Path("model")))
        assert ModelFolder(Path(f"{folder}-back")).card == ModelFolder(Path("model")).card


def test_a_trained_parser_is_exported():
    manyheads("train", write_task("task", "parsing"), "train.steps=2", "train.validate_every=0")
    assert "within" in manyheads("export", "runs/small", "--format=huggingface", "--output=out").out
    manyheads("import", "out", "--output=back")
    assert len({Predictor(name).predict(["the dog runs"])[0] for name in ("runs/small", "back")}) == 1


def test_fp16_and_int8_are_smaller(trained):
    for precision in ("fp32", "fp16", "int8"):
        manyheads("export", trained, "--format=ctranslate2", "--precision", precision, "--output", precision)
    fp32, fp16, int8 = (Path(name, "model.bin").stat().st_size for name in ("fp32", "fp16", "int8"))
    assert int8 < fp16 < 0.6 * fp32
    assert json.loads(Path("int8/config.json").read_text())["add_source_eos"]


@pytest.mark.parametrize(("target", "precision"), [("huggingface", "fp32"), ("ctranslate2", "int8")])
def test_an_export_that_is_wrong_fails_its_check_and_leaves_nothing(trained, target, precision):
    def swap_keys_and_values():
        read = weights.Weights.__getitem__
        weights.Weights.__getitem__ = lambda self, name: read(self, name.replace(".key.", ".value."))

    flags = ("--format", target, "--precision", precision, "--output", "out")
    outcome = Command("export", trained, *flags, before=swap_keys_and_values).finish()
    assert (outcome.code, "differ from ours" in outcome.err, list(Path().iterdir())) == (1, True, [])


def test_what_a_target_cannot_express_or_lacks_is_named(small, trained):
    write_random_model(Path("model"), small.parent / "data/tokenizer.model", positions="rotary", qk_norm=True)
    message = refused("export", "model", "--format=huggingface", "--output=out", "--family=marian")
    assert "model.positions=rotary (it takes sinusoidal)" in message
    assert "model.qk_norm=true (it takes false or self)" in refused(
        "export", "model", "--format=ctranslate2", "--output=out"
    )

    def uninstall():
        sys.modules["ctranslate2"] = None

    assert "pip install ctranslate2" in refused(
        "export", trained, "--format=ctranslate2", "--output=out", before=uninstall
    )
