"""Every family against transformers: small random models of each, and those on the hub that can be had."""

import json
import shutil
from pathlib import Path

import ctranslate2
import numpy as np
import pytest
from support.harness import assert_follows, checkpoints, layout, manyheads, metric, pairs_in, refused, tensors
from support.parity import assert_same_ids, assert_same_logits, assert_same_tensors, generated
from support.their_models import FAMILIES, LANGUAGES, load
from support.toy_tasks import write_task

from manyheads import Predictor, Translator, UserError, checkpoint
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.data.corpora.languages import code_for
from manyheads.data.corpora.text import read_lines

PAIRS = [("The dog sees a small cat.", "Der Hund sieht eine kleine Katze."), ("Zoë paid 12 € (for 牛)!", "Ja.")]
TOKENS = 12
QUICK = layout("train.steps=2 train.valid_beam=0")


@pytest.fixture(scope="module")
def news(public_data):
    return [list(read_lines(public_data / f"newstest/newstest2013.en-de.{lang}.gz")) for lang in ("en", "de")]


def assert_same_greedy_output(ours, model, tokenizer, texts, languages=(), tokens=TOKENS):
    card = ModelFolder.find(Path(ours)).card
    plain = {"num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0}
    if not card.model.decoder_layers:
        inputs = tokenizer([f"The {tokenizer.mask_token} sees a small cat."], return_tensors="pt")
        ids = inputs.input_ids.where(inputs.input_ids != tokenizer.mask_token_id, model(**inputs).logits.argmax(2))
        (filled,) = Predictor(ours, precision="fp32").predict(["The <mask> sees a small cat."])
        assert filled.text == " ".join(tokenizer.decode(ids[0], skip_special_tokens=True).split())
    elif not card.model.encoder_layers:
        found = Predictor(ours, precision="fp32", beam=1, max_extra_tokens=tokens).predict(texts := [*texts, "a"])
        whole = [" ".join((prompt + each.text).split()) for prompt, each in zip(texts, found, strict=True)]
        assert whole == generated(model, tokenizer, texts, max_new_tokens=tokens, **plain)
    else:
        labels = tokenizer(text_target="").input_ids
        first = {"forced_bos_token_id": labels[0]} if labels[0] != tokenizer.eos_token_id else {}
        options = plain | first | ({"decoder_start_token_id": labels[-1]} if card.model.start_token == "last" else {})
        options |= {"forced_eos_token_id": None, "suppress_tokens": [tokenizer.pad_token_id]}
        settings = dict(zip(("source_lang", "target_lang"), languages, strict=False))
        settings |= {"beam": 1, "max_tokens": tokens, "min_tokens": 0, "no_repeat_ngram": 0, "prefix": None}
        found = Translator(ours, precision="fp32", **settings).translate(texts, as_is=True)
        assert found == generated(model, tokenizer, texts, max_new_tokens=tokens + len(first), **options)
        assert len(set(found)) == len(texts)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_transformers_logits_and_greedy_output_and_goes_back(imported, family):
    (theirs, ours) = imported(family)
    languages = LANGUAGES.get(family, ())
    model, tokenizer = load(theirs, languages)
    assert_same_logits(ours, model, tokenizer, PAIRS, languages)
    assert_same_greedy_output(ours, model, tokenizer, [source for source, _ in PAIRS], languages)
    assert "modelling file" not in manyheads("export", ours, "--format=huggingface", "--output=out").out
    back, its_tokenizer = load("out", languages)
    assert_same_tensors(model, back)
    assert_same_logits(ours, back, its_tokenizer, PAIRS, languages)
    manyheads("import", "out", "--output=again", before=lambda: setattr(checkpoint.tensors, "FILE_BYTES", 9000))
    np.testing.assert_equal(tensors(Path("again")), tensors(ours))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_ids_are_its_tokenizers_on_newstest2013(imported, family, news):
    (theirs, ours) = imported(family)
    languages = LANGUAGES.get(family, (None, None))
    sides = news if ModelFolder(ours).card.task.name == "translation" else [news[0] + news[1], ()]
    assert_same_ids(ours, load(theirs, LANGUAGES.get(family, ()))[1], *sides, languages)


@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        "distilbert/distilgpt2",
        *(
            pytest.param(name, marks=pytest.mark.hub)
            for name in (
                "google/flan-t5-small",
                "facebook/bart-base",
                "facebook/bart-large-cnn",
                "google-bert/bert-base-cased",
                "FacebookAI/roberta-base",
                "FacebookAI/xlm-roberta-base",
            )
        ),
    ],
)
def test_a_model_from_the_hub(name, news):
    try:
        model, tokenizer = load(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    manyheads("import", name, "--output=model")
    is_both = model.config.is_encoder_decoder
    assert_same_ids("model", tokenizer, *(news if is_both else [news[0] + news[1]]))
    prefix = "translate English to German: " * ("t5" in name)
    pairs = [(prefix + source, target) for source, target in zip(news[0][:3], news[1], strict=False)]
    assert_same_logits("model", model, tokenizer, pairs)
    assert_same_greedy_output("model", model, tokenizer, [source for source, _ in pairs])
    if "cnn" in name:  # by its own beam, lengths and ban on repeats
        article = [" ".join(news[0][1:12])]
        assert Translator("model", precision="fp32").translate(article) == generated(model, tokenizer, article)
    manyheads("export", "model", "--format=huggingface", "--output=out")
    assert_same_tensors(model, load("out")[0])
    for folder in ("model", "out"):
        shutil.rmtree(folder)


@pytest.mark.parametrize("early_stopping", [True, False])
def test_generation_settings_carry_over_both_ways(imported, early_stopping, small):
    shutil.copytree(imported("bart")[0], "theirs")
    model, tokenizer = load("theirs")
    model.final_logits_bias[0, tokenizer.eos_token_id] += 2.3  # so that hypotheses end at many lengths
    model.final_logits_bias[0, tokenizer.bos_token_id] += 5  # BART repeats it, and the forced one counts in the ban
    settings = {"num_beams": 3, "length_penalty": 2.0, "min_length": 7, "max_length": 50, "no_repeat_ngram_size": 2}
    model.generation_config.update(**settings, early_stopping=early_stopping, suppress_tokens=[1])
    model.save_pretrained("theirs")
    manyheads("import", "theirs", "--output=model")
    sources = [source for source, _ in pairs_in(small.parent / "valid")]
    found = Translator("model", precision="fp32").translate(sources)
    assert found == generated(model, tokenizer, sources)
    assert found != Translator("model", precision="fp32", min_tokens=0, no_repeat_ngram=0).translate(sources)
    manyheads("export", "model", "--format=huggingface", "--output=out")
    assert settings.items() <= json.loads(Path("out/generation_config.json").read_text()).items()


def test_languages_are_named_in_any_spelling_and_a_split_model_agrees(imported):
    (_, nllb) = imported("nllb")
    (_, marian) = imported("marian")
    text = f"{PAIRS[0][0]}\n"

    def translated(model, *flags):
        return manyheads("translate", model, "--max-tokens=8", "--precision=fp32", *flags, stdin=text).out

    german = translated(nllb, "--from=eng_Latn", "--to=deu_Latn")
    assert german == translated(nllb, "--from=English", "--to=de-DE", "--tensor=2", "--pipeline=2")
    assert len({translated(nllb, "--from=en", f"--to={lang}", "--n-best=1") for lang in ("de", "fr")}) == 2
    assert "give --from" in refused("translate", nllb, "--to=de", stdin=text)
    assert "no language for deu_Cyrl. The nearest of its 202 are deu_Latn" in refused(
        "translate", nllb, "--to=deu_Cyrl"
    )
    assert Translator(marian, target_lang="de").translate([text]) == Translator(marian).translate([f">>deu<< {text}"])
    with pytest.raises(UserError, match="no tag for sv"):
        Translator(marian, target_lang="sv")
    with pytest.raises(UserError, match="names no languages"):
        Translator(imported("bart")[1], target_lang="de")
    assert [code_for(lang, ["zho_Hans", "zho_Hant", "arb_Arab", "arb_Latn"], "") for lang in ("zh", "zh-TW", "ar")] == [
        "zho_Hans",
        "zho_Hant",
        "arb_Arab",
    ]


@pytest.mark.parametrize(
    ("family", "file", "change"),
    [
        ("marian", "config", {"share_encoder_decoder_embeddings": False}),
        ("marian", "tokenizer_config", {"separate_vocabs": True}),
        ("marian", "config", {"decoder_start_token_id": 7}),
        ("nllb", "tokenizer_config", {"legacy_behaviour": True}),
        ("nllb-moe", "config", {"second_expert_policy": "sampling"}),
        ("bart", "config", {"decoder_ffn_dim": 96}),
        ("bart", "config", {"activation_function": "mish"}),
        ("bert", "config", {"position_embedding_type": "relative_key"}),
        ("bert", "config", {"architectures": ["BertForMultipleChoice"]}),
        ("gpt2", "config", {"scale_attn_by_inverse_layer_idx": True}),
    ],
    ids=str,
)
def test_what_we_cannot_represent_is_refused_by_its_name(imported, family, file, change):
    path = Path(shutil.copytree(imported(family)[0], "theirs"), f"{file}.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert f"theirs has {next(iter(change))}=" in refused("import", "theirs", "--output=model")
    assert not Path("model").exists()


@pytest.mark.parametrize(
    ("family", "more", "split"),
    [
        ("marian", "data.train.0.tag=>>deu<< data.valid.tag=>>deu<< data.test=null", "tensor=2 pipeline=2"),
        ("nllb", "", None),
        ("mbart", "", None),
        ("nllb-moe", "", "data=2 expert=2"),
    ],
)
def test_a_fine_tuned_import_goes_back_to_its_class_and_on_to_ctranslate2(imported, project, family, more, split):
    (theirs, ours) = imported(family)
    languages = LANGUAGES.get(family, ())
    settings = (f"train.init_from={ours}", *QUICK, *layout(more), "data.clean.max_ratio=null")
    manyheads("train", project, *settings, "run_dir=run")
    if split:
        manyheads("train", project, *settings, "run_dir=split", *layout(split))
        assert_follows(Path("split"), Path("run"))
    model, tokenizer = load(theirs, languages)
    sources, targets = zip(*pairs_in("valid"), strict=True)
    sources = [f">>deu<< {source}" if more else source for source in sources]
    inputs = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    inputs.labels[inputs.labels == tokenizer.pad_token_id] = -100
    assert metric(Path("run"), "valid/loss")[0] == pytest.approx(model(**inputs).loss.item(), rel=1e-5)

    manyheads("export", "run", "--format=huggingface", "--output=out")
    tuned, tokenizer = load("out")  # which knows its languages now
    assert type(tuned) is type(model)
    assert_same_logits("run", tuned, tokenizer, PAIRS)
    if family == "nllb-moe":
        return
    translator = Translator("run", precision="fp32", beam=1, max_tokens=TOKENS, max_extra_tokens=TOKENS)
    forced = tokenizer.convert_ids_to_tokens(tokenizer(text_target="").input_ids)
    forced = [[token for token in forced if token != "</s>"]] * len(sources)
    most = TOKENS + len(forced[0]) * (family != "mbart")  # which starts from its language
    ctranslate2.converters.TransformersConverter("out").convert("converted")
    results = ctranslate2.Translator("converted").translate_batch(
        [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(sources).input_ids],
        forced if forced[0] else None,
        beam_size=1,
        max_decoding_length=most,
    )
    texts = (
        tokenizer.decode(tokenizer.convert_tokens_to_ids(each.hypotheses[0]), skip_special_tokens=True)
        for each in results
    )
    assert [" ".join(text.split()) for text in texts] == translator.translate(sources, as_is=True)
    if family == "mbart":
        assert "ct2-transformers-converter" in refused("export", "run", "--format=ctranslate2", "--output=direct")
    else:
        assert "translations are ours" in manyheads("export", "run", "--format=ctranslate2", "--output=direct").out


@pytest.mark.parametrize(
    ("family", "task", "head"),
    [
        ("bert", "tagging", "BertForTokenClassification"),
        ("bert", "masked_language_modeling", "BertForMaskedLM"),
        ("roberta", "classification", "RobertaForSequenceClassification"),
        ("gpt2", "language_modeling", "GPT2LMHeadModel"),
        ("bart", "classification", "ManyheadsForSequenceClassification"),
    ],
)
def test_an_import_learns_another_task_and_goes_back_with_that_head(imported, family, task, head):
    settings = (write_task("task", task), f"train.init_from={imported(family)[1]}", "train.steps=2")
    manyheads("train", *settings)
    if task == "masked_language_modeling":
        manyheads("train", *settings, "run_dir=split", *layout("tensor=2 data=2 zero=3"))
        assert_follows(Path("split"), Path("runs/small"))
    manyheads("export", "runs/small", "--format=huggingface", "--output=out")
    model, tokenizer = load("out", trust_remote_code=family == "bart")
    assert type(model).__name__ == head
    assert_same_logits("runs/small", model, tokenizer, [("the dog runs", "")])
    if task == "tagging":
        inputs = tokenizer(words := ["the", "zebra", "sees", "Xyz"], is_split_into_words=True, return_tensors="pt")
        firsts = [inputs.word_ids().index(word) for word in range(len(words))]
        best = model(**inputs).logits[0, firsts].log_softmax(1).max(1)
        (found,) = Predictor("runs/small", precision="fp32").predict([" ".join(words)])
        assert found.text.split() == [model.config.id2label[id_] for id_ in best.indices.tolist()]
        assert found.score == pytest.approx(best.values.sum().item(), abs=1e-4)
    manyheads("import", "out", "--output=again")
    again = tensors(Path("again"))
    trained = tensors(checkpoints(Path("runs/small"))[-1])
    np.testing.assert_equal({name: again[name] for name in trained}, trained)
