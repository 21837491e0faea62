"""Small models of each family with random weights, made and saved by transformers' own classes."""

import json
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers
from transformers.models.m2m_100 import tokenization_m2m_100
from transformers.models.nllb import tokenization_nllb

from manyheads.data.corpora.synthetic import synthetic_corpus

_CHARACTERS = "abcdefghijklmnopqrstuvwxyzäöüß ABCDEFGHIJKLMNOPQRSTUVWXYZ 0123456789 .,:;!?'\"()-%€"
_BART = {"d_model": 32, "max_position_embeddings": 300, "encoder_layers": 2, "decoder_layers": 2}
_BART |= {
    f"{stack}_{key}": n for stack in ("encoder", "decoder") for key, n in (("ffn_dim", 48), ("attention_heads", 4))
}
_BERT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
# The codes of a source and a target, for those that have languages.
LANGUAGES = {"m2m100": ("en", "de"), "mbart": ("en_XX", "de_DE"), "mbart50": ("en_XX", "de_DE")}
LANGUAGES |= dict.fromkeys(("nllb", "nllb-moe"), ("eng_Latn", "deu_Latn"))


def _text(*sides):
    return [_CHARACTERS, *(pair[side] for pair in synthetic_corpus()["train"][:2000] for side in sides)]


def _spm(path, sides=(0, 1), size=200, **options):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_text(*sides)),
            model_writer=file,
            num_threads=1,  # a pool of threads would stay, and crash the forked commands that learn unigram pieces
            **{"vocab_size": size, "character_coverage": 1, "minloglevel": 2, "hard_vocab_limit": False} | options,
        )
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return model.id_to_piece(list(range(3, len(model))))


def _write_vocabulary(folder, tokens):
    (folder / "vocab.json").write_text(json.dumps({token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}))


def _byte_level(folder, specials):
    learnt = tokenizers.ByteLevelBPETokenizer()
    learnt.train_from_iterator(_text(0, 1), 400, show_progress=False, special_tokens=specials)
    learnt.save_model(str(folder))


def _marian(folder):
    """As OPUS-MT: a model for each side, one vocabulary in an order of its own, and the padding last."""
    pieces = [*_spm(folder / "source.spm", [0], 120), *_spm(folder / "target.spm", [1], 150)]
    _write_vocabulary(folder, ["</s>", "<unk>", *sorted(pieces), ">>deu<<", ">>fra<<", "<pad>"])
    tokenizer = transformers.MarianTokenizer.from_pretrained(folder, source_lang="en", target_lang="gem")
    ids = {"pad_token_id": len(tokenizer) - 1, "decoder_start_token_id": len(tokenizer) - 1, "eos_token_id": 0}
    options = {"activation_function": "swish", "scale_embedding": True, "bos_token_id": 0, "forced_eos_token_id": 0}
    return tokenizer, transformers.MarianMTModel, _BART | ids | options


def _m2m100(folder):
    pieces = _spm(folder / "sentencepiece.bpe.model", model_type="bpe")
    _write_vocabulary(folder, ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)])
    codes = [f"__{code}__" for code in tokenization_m2m_100.FAIRSEQ_LANGUAGE_CODES["m2m100"]]
    tokenizer = transformers.M2M100Tokenizer.from_pretrained(folder, additional_special_tokens=codes)
    rows = max(tokenizer.get_vocab().values()) + 9
    return tokenizer, transformers.M2M100ForConditionalGeneration, _BART | {"vocab_size": rows}


def _nllb(folder):
    _spm(folder / "sentencepiece.bpe.model", model_type="bpe")
    codes = tokenization_nllb.FAIRSEQ_LANGUAGE_CODES
    tokenizer = transformers.NllbTokenizer.from_pretrained(folder, extra_special_tokens=codes)
    return tokenizer, transformers.M2M100ForConditionalGeneration, _BART | {"vocab_size": len(tokenizer) + 2}


def _nllb_moe(folder):
    tokenizer, _, options = _nllb(folder)
    experts = {"num_experts": 4, "encoder_sparse_step": 2, "decoder_sparse_step": 2}
    return tokenizer, transformers.NllbMoeForConditionalGeneration, options | experts


def _bart(folder):
    _byte_level(folder, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    mask = transformers.AddedToken("<mask>", lstrip=True, special=True)
    tokenizer = transformers.RobertaTokenizer.from_pretrained(folder, mask_token=mask)
    return tokenizer, transformers.BartForConditionalGeneration, _BART


def _mbart(folder, kind="MBartTokenizer"):
    _spm(folder / "sentencepiece.bpe.model")
    options = _BART | {"scale_embedding": True} | ({"decoder_start_token_id": 2} if "50" in kind else {})
    return getattr(transformers, kind).from_pretrained(folder), transformers.MBartForConditionalGeneration, options


def _mt5(folder):
    _spm(folder / "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder)
    options = {"d_model": 32, "d_ff": 40, "num_layers": 2, "num_heads": 4, "d_kv": 6, "vocab_size": len(tokenizer) + 5}
    return tokenizer, transformers.MT5ForConditionalGeneration, options


def _bert(folder):
    learnt = tokenizers.BertWordPieceTokenizer(lowercase=False)
    learnt.train_from_iterator(_text(0, 1), 300, min_frequency=1, show_progress=False)
    learnt.save_model(str(folder))
    tokenizer = transformers.BertTokenizer.from_pretrained(folder, do_lower_case=False)
    return tokenizer, transformers.BertForMaskedLM, _BERT


def _roberta(folder):
    options = {"max_position_embeddings": 302, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    return _bart(folder)[0], transformers.RobertaForMaskedLM, _BERT | options


def _gpt2(folder):
    _byte_level(folder, [])
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(folder)
    ids = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    return tokenizer, transformers.GPT2LMHeadModel, {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 300} | ids


FAMILIES = {
    "marian": _marian,
    "m2m100": _m2m100,
    "nllb": _nllb,
    "nllb-moe": _nllb_moe,
    "bart": _bart,
    "mbart": _mbart,
    "mbart50": lambda folder: _mbart(folder, "MBart50Tokenizer"),
    "mt5": _mt5,
    "bert": _bert,
    "roberta": _roberta,
    "gpt2": _gpt2,
}


def write_model(family, folder):
    """NLLB's is in 16 bits and in shards, and Marian's is a pickle, as theirs on the hub are."""
    folder.mkdir()
    tokenizer, cls, options = FAMILIES[family](folder)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = cls(cls.config_class(**{"vocab_size": len(tokenizer)} | options))
    if family == "mt5":
        model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    for name, values in [*model.named_parameters(), *model.named_buffers()]:
        if values.requires_grad or name == "final_logits_bias":
            values.data += torch.randn_like(values) * (0.05 if "shared" in name or "bias" in name else 0.2)
    if family in LANGUAGES:  # or it would repeat a language's code, which is no text
        ids = [*tokenizer.all_special_ids, *range(max(tokenizer.get_vocab().values()) + 1, model.config.vocab_size)]
        model.model.shared.weight.data[ids] *= 0.1
        model.model.shared.weight.data *= 3  # or the positions would drown the source's words
    if family == "marian":
        model.model.shared.weight.data[-1] = model.final_logits_bias[0, -1] = 0
        model.generation_config.bad_words_ids = [[len(tokenizer) - 1]]
    if family == "bart":
        model.generation_config.forced_bos_token_id = 0
    model = model.half() if family == "nllb" else model
    model.save_pretrained(folder, max_shard_size="40KB" if "nllb" in family else "1GB")
    if family == "marian":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        Path(folder, "model.safetensors").unlink()


def load(folder, languages=(), **options):
    """A model in fp32, with the head that it was saved with, and its tokenizer."""
    config = transformers.AutoConfig.from_pretrained(folder, **options)
    name = config.architectures[0].replace("BartModel", "BartForConditionalGeneration")
    cls = getattr(transformers, name, None) or getattr(transformers, name.replace("Manyheads", "AutoModel"))
    model = cls.from_pretrained(folder, dtype=torch.float32, **options)
    for module in model.modules():
        if type(module).__name__ == "NllbMoeSparseMLP":
            module.forward = _top_two(module, config.moe_token_dropout)
    codes = dict(zip(("src_lang", "tgt_lang"), languages, strict=False))
    return model, transformers.AutoTokenizer.from_pretrained(folder, **codes, **options)


def _top_two(layer, dropout):
    """NLLB's experts by its paper, since transformers 5.27 routes by the wrong indices."""

    def forward(x, *_):
        gates, chosen = layer.router.classifier(x).softmax(-1).topk(2)
        every = torch.stack([expert(x) for expert in layer.experts.values()], 2)
        weights = torch.zeros(every.shape[:3]).scatter(2, chosen, gates / gates.sum(-1, keepdim=True))
        return (weights[..., None] * every).sum(2) * (1 - dropout)

    return forward
