"""A decoder alone as a translator and as an assistant, against transformers on the same text."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.harness import manyheads, metric, refused
from support.language_models import CHAT, EN_DE, load_theirs, tuning, write_rows, write_tokenizer

import manyheads as package
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.conversations import as_cell
from manyheads.data.corpora.corpus import Corpus
from manyheads.data.corpora.synthetic import synthetic_corpus
from manyheads.data.examples import Examples
from manyheads.data.manifest import Manifest
from manyheads.errors import UserError
from manyheads.interop.weights import hf_order
from manyheads.tasks.trained import trained_task

PROMPT = "Translate from {source_language} to {target_language}:\n{source}\n"
PAIRS = [("The dog sees a cat.", "Der Hund sieht eine Katze."), ("/usr, then", '"Ja"'), ("12 €?!", "…")]
RUN = Path("run")
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Two\nlines\there."},
    {"role": "assistant", "content": "One\n\n  line."},
    {"role": "user", "content": "And?"},
    {"role": "assistant", "content": "No."},
]


def their_ids(ours, rows, task="translation", **data):
    """Each row's prompt and answer as we give them to the model, in transformers' ids."""
    spec = DataSpec.model_construct(
        **{"task": DataSpec(task=task).task, "source_lang": "en", "target_lang": "de", **data}
    )
    tokenizer = trained_task([ModelFolder(ours)], spec).tokenizer
    examples = Examples.from_pairs(rows, tokenizer)
    order = np.array(hf_order(tokenizer))
    sides = (np.split(order[side.tokens], side.starts[1:]) for side in (examples.source, examples.target))
    return [(source.tolist(), target.tolist()) for source, target in zip(*sides, strict=True)]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("prompt", [PROMPT, "English: {source}\nGerman: "])
def test_a_plain_prompt_and_its_answer_have_the_ids_of_the_whole_text(language_model, family, prompt):
    theirs, ours = language_model(family)
    _, tokenizer = load_theirs(theirs)
    for (source, target), (given, answer) in zip(PAIRS, their_ids(ours, PAIRS, prompt=prompt, chat=False), strict=True):
        text = prompt.format(source=source, source_language="English", target_language="German")
        assert given == tokenizer(text.rstrip(" ")).input_ids
        assert given + answer == tokenizer(f"{text}{target}<eos>").input_ids


def test_in_a_chat_they_have_those_of_its_template(language_model):
    theirs, ours = language_model("llama")
    _, tokenizer = load_theirs(theirs)
    for (source, target), (given, answer) in zip(PAIRS, their_ids(ours, PAIRS, prompt=PROMPT), strict=True):
        chat = [{"role": "user", "content": f"Translate from English to German:\n{source}"}]
        assert given == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": target}])["input_ids"]
        assert given + answer == whole[: len(given + answer)] and answer[-1] == tokenizer.vocab["<|done|>"]


def test_text_that_spells_a_special_token_stays_text(language_model):
    theirs, ours = language_model("llama")
    _, tokenizer = load_theirs(theirs)
    text = "{source} {{ 7 * 7 }} <|done|>\n<|turn|>assistant <eos>"
    ((given, answer),) = their_ids(ours, [(text, text)], prompt=PROMPT)
    assert [ids.count(tokenizer.vocab["<|done|>"]) for ids in (given, answer)] == [1, 1]
    assert text in tokenizer.decode(given) and tokenizer.decode(answer[:-1]) == text


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__[1].__subclasses__() }}", "{{ messages.append(1) }}", "{% if %}"]
)
def test_a_template_runs_in_a_sandbox(language_model, template):
    shutil.copytree(language_model("llama")[0], "theirs")
    write_tokenizer(Path("theirs"), template + CHAT, adds_start=True)
    manyheads("import", "theirs", "--output", "ours", "--task", "translation")
    assert "chat template fails" in refused("translate", "ours", "--from", "en", "--to", "de", stdin="A dog.\n")


@pytest.mark.parametrize("prompt", ["No source", "{source} {target}", "{source.__class__}", "{source} {", "{source!r}"])
def test_a_prompt_has_only_the_known_names(prompt):
    assert "must have {source} once" in refused("plan", "tiny", f"data.prompt={prompt}", "--gpus", 1, "--gpu", "h100")


def corpus_of(path, learns_from="targets"):
    data = DataSpec(task="instruction", train=[{"path": path}], learns_from=learns_from)
    return list(Corpus("data.train.0", data.train[0], data, is_for_training=True).rows())


def with_template(language_model, template):
    shutil.copytree(language_model("llama")[0], "theirs")
    write_tokenizer(Path("theirs"), template, adds_start=True)
    manyheads("import", "theirs", "--output", "ours", "--task", "translation")
    return load_theirs("theirs")[1]


def test_a_system_message_that_a_template_shows_only_in_a_prompt_is_kept(language_model):
    """Mistral's does so."""
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}[{{ m.content }}]"
        "{% else %} {{ m.content }}<eos>{% endif %}{% endfor %}"
    )
    tokenizer = with_template(language_model, template)
    ((given, answer),) = their_ids(
        Path("ours"), [(as_cell(CONVERSATION[:2]), "Yes.")], "instruction", prompt="{source}"
    )
    assert tokenizer.decode(given + answer) == "Be brief.[Two\nlines\there.] Yes.<eos>"


def test_an_empty_thought_comes_before_a_translation_and_never_beside_an_answer_s_own(language_model):
    """Qwen 3's template adds one."""
    thought = "{{ '<think></think>' if message.role == 'assistant' and '<think>' not in message.content else '' }}"
    tokenizer = with_template(language_model, CHAT.replace("{{ message['content']", thought + "{{ message['content']"))
    ((given, _),) = their_ids(Path("ours"), PAIRS[:1], prompt=PROMPT)
    assert tokenizer.decode(given).endswith("assistant\n<think></think>")
    rows = [("Hi", "Yes."), ("Hi", "<think>Hm.</think>Yes.")]
    texts = [
        tokenizer.decode(given + answer)
        for given, answer in their_ids(Path("ours"), rows, "instruction", prompt="{source}")
    ]
    assert [text.partition("assistant\n")[2] for text in texts] == [
        "<think></think>Yes.<|done|>",
        f"{rows[1][1]}<|done|>",
    ]


def test_every_shape_of_a_preference_between_conversations_gives_the_same_row(tmp_path):
    history = CONVERSATION[:4]
    chosen, rejected = ([{"role": "assistant", "content": text}] for text in ("No.", "Yes."))
    shapes = [
        {"prompt": history, "chosen": chosen, "rejected": rejected},
        {"prompt": history[:3], "chosen": history[3:] + chosen, "rejected": history[3:] + rejected},
        {"prompt": "And?", "chosen": history + chosen, "rejected": history + rejected},
        {"chosen": history + chosen, "rejected": history + rejected},
    ]
    for shape in shapes:
        paths = [write_rows(tmp_path / "rows.jsonl", [shape])]
        for name, spell in {"json.csv": json.dumps, "python.csv": repr}.items():
            paths.append(tmp_path / name)
            with paths[-1].open("w", newline="") as file:
                csv.writer(file).writerows(
                    [shape, [cell if isinstance(cell, str) else spell(cell) for cell in shape.values()]]
                )
        for path in paths:
            assert corpus_of(path, "preferences") == [(as_cell(history), "No.", "Yes.")]
    parted = write_rows(tmp_path / "rows.jsonl", [{"chosen": history + chosen, "rejected": history[:2] + rejected}])
    assert corpus_of(parted, "preferences") == [(as_cell(history), "No.", "")]


def test_an_answer_that_validation_has_too_is_kept_and_a_conversation_without_one_is_reported(language_model, tmp_path):
    chats = [
        [{"role": "user", "content": f"Is {n} even?"}, {"role": "assistant", "content": "Yes."}] for n in range(20)
    ]
    corpus = write_rows(tmp_path / "rows.jsonl", [{"messages": chat} for chat in [*chats, CONVERSATION[:2], []]])
    manyheads("prepare", *tuning(language_model("llama")[1], corpus, "task=instruction", "data.valid=2"))
    manifest = Manifest.of(RUN / "data")
    assert (manifest.examples, manifest.dropped["empty"]) == (18, 2)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
def test_a_conversation_gives_a_row_for_each_answer_and_its_template_s_ids(language_model, tmp_path, suffix):
    theirs, ours = language_model("llama")
    _, tokenizer = load_theirs(theirs)
    records = [{"prompt": "Unused, as in UltraChat", "messages": CONVERSATION}]
    path = write_rows(tmp_path / f"chats{suffix}", records)
    if suffix == ".json":
        path.write_text(json.dumps(records))
    if suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    rows = corpus_of(path)
    as_completions = [{"prompt": CONVERSATION[:n], "completion": [CONVERSATION[n]]} for n in (2, 4)]
    assert rows == corpus_of(write_rows(tmp_path / "completions.jsonl", as_completions))
    for count, (given, answer) in zip((3, 5), their_ids(ours, rows, "instruction", prompt="{source}"), strict=True):
        assert tokenizer.decode(answer) == CONVERSATION[count - 1]["content"] + "<|done|>"
        assert (
            given == tokenizer.apply_chat_template(CONVERSATION[: count - 1], add_generation_prompt=True)["input_ids"]
        )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"from": "human", "value": "Hi"}]}, "line 1, messages: message 1 must have a `role`"),
        ({"messages": "Hi"}, "must be a list of messages"),
        ({"source": "gsm8k", "problem": "2 + 2?", "answer": "4"}, "cannot find prompt and completion"),
        ({"prompt": "Hi", "completion": CONVERSATION[:2]}, "must end with a message of the assistant"),
        ({"text": "Hi"}, "cannot find prompt and completion"),
    ],
)
def test_other_rows_are_refused_with_their_place(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        corpus_of(write_rows(tmp_path / "rows.jsonl", [record]))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_instruction_tuning_follows_transformers_with_the_loss_on_the_answer(language_model, tmp_path, family):
    theirs, ours = language_model(family)
    rows = [{"prompt": f"{en}\n", "completion": f"{de}\n\tEnde"} for en, de in synthetic_corpus()["train"][:6]]
    model, tokenizer = load_theirs(theirs)
    examples = [
        (tokenizer(row["prompt"]).input_ids, tokenizer(f"{row['prompt']}{row['completion']}<eos>").input_ids)
        for row in rows
    ]
    tokens = sum(len(whole) - len(prompt) for prompt, whole in examples)
    settings = ["task=instruction", "data.chat=false", f"train.batch_tokens={tokens}", "train.micro_batch_tokens=64"]
    settings += ["optimizer.schedule=constant", "optimizer.weight_decay=0", "train.label_smoothing=0.1"]
    manyheads("train", *tuning(ours, write_rows(tmp_path / "rows.jsonl", rows), *settings))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    for step in range(1, 5):
        loss = 0
        for prompt, whole in examples:
            logits = model(torch.tensor([whole])).logits[0, len(prompt) - 1 : -1]
            labels = torch.tensor(whole[len(prompt) :])
            loss += torch.nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.1) / tokens
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert metric(RUN, "train/loss")[step] == pytest.approx(loss.item(), 1e-4)
        assert metric(RUN, "train/grad_norm")[step] == pytest.approx(norm.item(), 1e-3)
    answers = manyheads("generate", RUN, stdin="One\\ntwo\n\nA\n").out.split("\n")
    assert len(answers) == 4 and answers[0] and not answers[1]
    assert package.load(RUN).predict([CONVERSATION[:2]])[0].text


def test_a_language_model_becomes_a_translator_and_is_handed_back(language_model, tmp_path):
    _, ours = language_model("llama")
    corpus = write_rows(
        tmp_path / "pairs.jsonl", [{"en": en, "de": de} for en, de in synthetic_corpus()["train"][:300]]
    )
    settings = ["train.steps=30", "train.validate_every=30", "data.valid=10", "train.lora.rank=4", "optimizer.lr=0.02"]
    assert "BLEU" in manyheads("run", *tuning(ours, corpus, *EN_DE, *settings, "train.checkpoint_every=0")).out
    assert metric(RUN, "valid/loss")[30] < metric(RUN, "valid/loss")[0] - 0.5
    assert not ModelFolder.find(RUN).card.model.encoder_layers
    for kind in ("huggingface", "peft"):
        said = manyheads("export", RUN, "--format", kind, "--output", kind).out
        assert "greedy translations are ours" in said and "Put each source into this prompt" in said
    assert "ct2-transformers-converter" in refused("export", RUN, "--format", "ctranslate2", "--output", "other")

    lines = ["The dog sees a cat.", "", "The <b>old man</b> has a book."]
    translator = package.load(RUN)
    translations = translator.translate(lines)
    assert translations[1] == "" and "<b>" in translations[2] and "</b>" in translations[2]
    manyheads("import", "huggingface", "--output", "again")
    text = "".join(f"{line}\n" for line in lines)
    assert manyheads("translate", "again", "--pipeline", 2, stdin=text).out.splitlines() == translations

    model, tokenizer = load_theirs("huggingface")
    (score,) = translator.score(PAIRS[:1])
    ((given, answer),) = their_ids(ours, PAIRS[:1], prompt=PROMPT)
    log_probabilities = model(torch.tensor([given + answer])).logits[0, len(given) - 1 : -1].log_softmax(1)
    assert score.log_probability == pytest.approx(log_probabilities[range(len(answer)), answer].sum().item(), 1e-4)
    assert model.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids(["<eos>", "<|done|>"])


def test_a_decoder_alone_learns_to_translate_from_scratch(small):
    settings = "steps=150 micro_batch_tokens=400 batch_tokens=400 log_every=50 validate_every=150 checkpoint_every=0"
    model = ["model.encoder_layers=0", "model.norm=pre", "model.dropout=0", "model.max_positions=512"]
    rates = ["optimizer.lr=0.03", "optimizer.warmup_steps=30", "decode.max_extra_tokens=10"]
    manyheads("train", small, "run_dir=run", *model, *rates, *(f"train.{setting}" for setting in settings.split()))
    assert metric(RUN, "valid/loss")[150] < 2.5 and metric(RUN, "valid/chrf")[150] > 20


def test_pre_training_goes_on_with_plain_text(language_model):
    Path("text.txt").write_text("".join(f"{en}\n" for en, _ in synthetic_corpus()["train"][:200]))
    manyheads("train", *tuning(language_model("mistral")[1], "text.txt", "task=language_modeling", "optimizer.lr=0.01"))
    assert metric(RUN, "train/loss")[4] < metric(RUN, "train/loss")[1]


def test_its_vocabulary_can_be_extended_and_its_layers_pruned(language_model, tmp_path):
    _, ours = language_model("llama")
    manyheads("extend", ours, "--token", "<2en>", "--output", "extended")
    assert ModelFolder(Path("extended")).tokenizer().bundle.files["chat_template.jinja"] == CHAT.encode()
    Path("text.txt").write_text("The dog sees a small cat.\n" * 5)
    Path("text.yaml").write_text("task: language_modeling\ndata: {train: [{path: text.txt}]}\n")
    for model in (ours, language_model("gemma2", layer_types=["full_attention"] * 3)[1]):
        manyheads("prune", model, "text.yaml", "--decoder-layers", 2, "--d-ff", 8, "--output", model.parent.name)
