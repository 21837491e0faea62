"""What comes with an import or goes with an export by default."""

import json
import shutil
from pathlib import Path

import ctranslate2
import numpy as np
import peft
import pytest
import sentencepiece
from support.harness import (
    manyheads,
    pairs_in,
    refused,
)
from support.parity import assert_same_logits
from support.their_models import load

from manyheads import Translator


@pytest.mark.parametrize("place", ["beside its base", "alone", "with no name"])
def test_an_adapter_of_peft_is_imported_with_its_base(imported, place):
    theirs = shutil.copytree(imported("bart")[0], Path("base").absolute())
    model, tokenizer = load(theirs)
    options = {"init_lora_weights": False, "use_rslora": True, "alpha_pattern": {"fc1": 3}}
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "fc1"], **options)).eval()
    if place == "with no name":
        model.peft_config["default"].base_model_name_or_path = model.base_model.model.name_or_path = ""
    model.save_pretrained(adapter := "base" if place == "beside its base" else "adapter")
    flags = ["--base=base"] if place == "with no name" else []
    if flags:
        assert "give that as --base" in refused("import", adapter, "--output=ours")
    manyheads("import", adapter, "--output=ours", *flags)
    assert_same_logits("ours", model, tokenizer, [("the dog runs", "der Hund läuft")])


def test_exports_carry_the_decoding_settings(small, trained):
    sources = [source for source, _ in pairs_in(small.parent / "test")]
    for target in ("huggingface", "ctranslate2"):
        manyheads("export", trained, f"--format={target}", f"--output={target}")
    pieces = sentencepiece.SentencePieceProcessor("ctranslate2/tokenizer.model")
    options = json.loads(Path("ctranslate2/decoding.json").read_text())
    results = ctranslate2.Translator("ctranslate2").translate_batch(pieces.encode(sources, out_type=str), **options)
    found = [pieces.decode(result.hypotheses[0]) for result in results]
    assert np.mean(np.equal(found, Translator(trained).translate(sources, as_is=True))) >= 0.9
    theirs = load("huggingface")[0].generation_config
    assert theirs.num_beams == options["beam_size"] == 4 and theirs.max_length < 40
