"""A T5 model of transformers as a model folder, a tensor at a time. transformers itself is not needed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from manyheads.checkpoint.model_folder import MODEL_FILE, ModelCard
from manyheads.checkpoint.tensors import WEIGHTS, TensorShard, write_index, write_tensor_shards
from manyheads.config.reading import validate
from manyheads.config.schema import DecodeConfig, ModelConfig
from manyheads.data.tokenizers.sentence_piece import BOS, EOS, PAD, TOKENIZER_FILE
from manyheads.errors import UserError
from manyheads.files import new_folder, sha256_of_file
from manyheads.interop.t5_tokenizer import read_json, t5_tokenizer
from manyheads.interop.weights import SIDES, SUBLAYERS, fuse
from manyheads.model.costs import RELATIVE_BUCKETS, RELATIVE_REACH, parameter_count

ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "swish", "gated-gelu": "geglu", "gated-silu": "swiglu"}
MODULES = {"self_attention": "SelfAttention", "cross_attention": "EncDecAttention", "feed_forward": "DenseReluDense"}
FIXED = {
    "relative_attention_num_buckets": RELATIVE_BUCKETS,
    "relative_attention_max_distance": RELATIVE_REACH,
    "layer_norm_epsilon": 1e-6,
}
_FILES = ["config.json", "model*.safetensors", "model.safetensors.index.json", "spiece.model", "tokenizer.json"]


def import_t5(name: str, output: Path, prefix: str | None) -> str:
    with new_folder(output) as folder:
        source = _find(name)
        theirs = read_json(source / "config.json")
        _check_is_t5(theirs, name)
        tensors = _Tensors(source)
        model = _model_config(theirs, tensors, name)
        rows = t5_tokenizer(source, len(tensors["shared.weight"]), folder / TOKENIZER_FILE)
        if rows[EOS] != theirs.get("eos_token_id", 1):
            raise UserError(f"{name}: the tokenizer's end token is not the config's eos_token_id")
        if rows[BOS] is None:  # T5 starts from its padding token
            rows[BOS] = theirs.get("decoder_start_token_id") or rows[PAD]
        pieces = (TensorShard(key, values.shape, 0, values.ravel()) for key, values in _weights(tensors, model, rows))
        written = write_tensor_shards(folder, WEIGHTS, 0, pieces)
        count = parameter_count(model, len(rows))
        if sum(np.prod(tensor.shape) for tensor in written.tensors.values()) != count:
            raise UserError(f"{name}: the weights do not have the sizes that config.json gives")
        write_index(folder, WEIGHTS, [written])
        ModelCard(
            model=model,
            decode=DecodeConfig(length_penalty_form="power"),
            vocab_size=len(rows),
            tokenizer_sha256=sha256_of_file(folder / TOKENIZER_FILE),
            source_lang=None,
            target_lang=None,
            prefix=prefix,
            steps=[],
            trained_to=0,
        ).write(folder / MODEL_FILE)
    return f"Imported {count:,} parameters into {output}"


def _find(name: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    try:
        _check_is_t5(read_json(Path(snapshot_download(name, allow_patterns=_FILES[:1]), _FILES[0])), name)
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except UserError:
        raise
    except Exception as error:  # the hub's client has many kinds, and its HTTP library more
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise UserError(f"{name} is not a folder here, and cannot be fetched from the hub: {reason}") from None


def _check_is_t5(theirs: dict[str, Any], name: str) -> None:
    if theirs.get("model_type") not in ("t5", "mt5"):
        raise UserError(f"{name} has model_type={theirs.get('model_type')}, and only t5 and mt5 can be imported")
    for key, value in FIXED.items():
        if theirs.get(key, value) != value:
            raise UserError(f"{name} has {key}={theirs[key]}, and only {value} can be imported")
    if theirs.get("feed_forward_proj", "relu") not in ACTIVATIONS:
        raise UserError(f"{name} has feed_forward_proj={theirs['feed_forward_proj']}, which cannot be imported")


class _Tensors:
    """Those of one safetensors file or of several, as fp32."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
        self._folder = folder
        self._files: dict[str, Path] = {}
        for path in (folder / Path(name).name for name in names):
            if not path.exists():
                raise UserError(f"there is no {path}. Only safetensors are read, since a .bin file is a pickle")
            try:
                with safe_open(path, "pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise UserError(f"{path} is damaged: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise UserError(f"{self._folder} has no tensor {name}: is it a whole encoder-decoder model?")
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name).float().numpy()


def _model_config(theirs: dict[str, Any], tensors: _Tensors, name: str) -> ModelConfig:
    # transformers 4 scales the output if it is tied. transformers 5 says "tied" of all, and has a key for the scale.
    scale_output = theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings", True))
    is_tied = "lm_head.weight" not in tensors or np.array_equal(tensors["lm_head.weight"], tensors["shared.weight"])
    values = {
        "encoder_layers": theirs.get("num_layers"),
        "decoder_layers": theirs.get("num_decoder_layers") or theirs.get("num_layers"),
        "d_model": theirs.get("d_model"),
        "d_ff": theirs.get("d_ff"),
        "heads": theirs.get("num_heads"),
        "d_k": theirs.get("d_kv"),
        "d_v": theirs.get("d_kv"),
        "dropout": theirs.get("dropout_rate", 0.1),
        "norm": "pre",
        "norm_type": "rms",
        "activation": ACTIVATIONS[theirs.get("feed_forward_proj", "relu")],
        "bias": False,
        "positions": "relative",
        "tie_embeddings": is_tied or "inputs",
        "scale_embeddings": False,
        "scale_attention": False,
        "scale_output": scale_output and theirs["model_type"] == "t5",
    }
    return validate(ModelConfig, values, f"{name}/config.json")


def _weights(tensors: _Tensors, model: ModelConfig, rows: list[Any]) -> Iterator[tuple[str, np.ndarray]]:
    """`rows` is each of our ids' row in their vocabulary."""
    yield "embeddings.shared.weight", tensors["shared.weight"][rows]
    if model.tie_embeddings == "inputs":
        yield "embeddings.output.weight", tensors["lm_head.weight"][rows]
    for stack, side in SIDES.items():
        yield f"{stack}_norm.weight", tensors[f"{stack}.final_layer_norm.weight"]
        bias = tensors[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        yield f"positions.{side}.weight", bias.T
        for layer in range(getattr(model, f"{stack}_layers")):
            for number, sublayer in enumerate(SUBLAYERS[stack]):
                theirs = f"{stack}.block.{layer}.layer.{number}"
                yield f"{stack}.{layer}.norms.{sublayer}.weight", tensors[f"{theirs}.layer_norm.weight"]
                for name, values in _sublayer(tensors, f"{theirs}.{MODULES[sublayer]}", sublayer, model).items():
                    yield f"{stack}.{layer}.{sublayer}.{name}.weight", values


def _sublayer(tensors: _Tensors, theirs: str, kind: str, model: ModelConfig) -> dict[str, np.ndarray]:
    def matrices(*names: str) -> list[np.ndarray]:
        return [tensors[f"{theirs}.{name}.weight"] for name in names]

    try:
        if kind == "feed_forward":
            *ups, down = matrices("wi_0", "wi_1", "wo") if model.is_gated else matrices("wi", "wo")
            return {"up": fuse(ups, model.d_ff), "down": down.T}
        q, k, v, out = matrices("q", "k", "v", "o")
        if kind == "self_attention":
            return {"qkv": fuse([q, k, v], model.heads), "out": out.T}
        return {"q": q, "kv": fuse([k, v], model.heads), "out": out.T}
    except ValueError:
        raise UserError(f"{theirs} does not have the sizes that config.json gives") from None
