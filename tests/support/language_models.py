"""Small language models of transformers' own classes, with random weights and a tokenizer that is learnt here."""

import json

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from manyheads.data.corpora.synthetic import synthetic_corpus

SPECIALS = ["<|turn|>", "<bos>", "<|done|>", "<pad>", "<eos>"]  # not in our order
# As Gemma's does, it ends a turn with another token than the end token.
CHAT = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message['role'] }}\n"
    "{{ message['content'] | trim }}<|done|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "vocab_size": 512}
SIZES |= {"bos_token_id": 1, "pad_token_id": 3, "eos_token_id": 4}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 5}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA_3 = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
_SLIDING_AND_FULL = ["sliding_attention", "full_attention", "sliding_attention"]
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA_3 | {"original_max_position_embeddings": 64}},
    "mistral": {"sliding_window": 6, "head_dim": 16},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "gemma2": _GEMMA | _CAPS,
    "gemma3_text": _GEMMA | {"layer_types": _SLIDING_AND_FULL, "rope_parameters": _GEMMA_3},
    "t5gemma": _GEMMA | _CAPS,
}


def write_language_model(family, folder, chat=CHAT, **settings):
    """Every weight is drawn, norms and biases too, and large enough for each to matter."""
    torch.manual_seed(0)
    values = SIZES | FAMILIES[family] | settings
    if family == "t5gemma":
        config = transformers.T5GemmaConfig(encoder=values, decoder=values | {"num_hidden_layers": 2}, vocab_size=512)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **values))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    write_tokenizer(folder, chat, adds_start=not family.startswith("qwen"))


def write_tokenizer(folder, chat, adds_start):
    """Like Llama 3's, it joins a mark with the line breaks after it, and so a source with its prompt."""
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+| ?[^\s\p{L}]+\n*|\s+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    texts = [f"Translate from English to German:\n{en}\n{de}" for en, de in synthetic_corpus()["train"][:300]]
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"pad_token": "<pad>"}))
    if chat:
        (folder / "chat_template.jinja").write_text(chat)


def load_theirs(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return kind.from_pretrained(folder, attn_implementation="eager"), tokenizer


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tuning(start, corpus, *overrides):
    """The arguments of a short run from a model, on one file."""
    settings = "steps=4 batch_tokens=300 micro_batch_tokens=160 log_every=1 validate_every=0 checkpoint_every=2"
    return (
        "fine-tune",
        "run_dir=run",
        f"train.init_from={start}",
        f"data.train.0.path={corpus}",
        "data.max_length=64",
        "optimizer.warmup_steps=1",
        "optimizer.lr=0.001",
        "train.precision=fp32",
        "train.label_smoothing=0",
        "parallel.data=1",
        "decode.max_extra_tokens=6",
        *(f"train.{setting}" for setting in settings.split()),
        *overrides,
    )


EN_DE = ("data.source_lang=en", "data.target_lang=de")
