"""Any model of built-in layers, with a modelling file of its own. Its settings and its tensors have our names."""

from manyheads.config.schema import ModelConfig
from manyheads.interop.families.base import HEADS, Family, HfConfig

MODELING, TOKENIZATION = "modeling_manyheads", "tokenization_manyheads"
OWN_TOKENIZER = "manyheads.tokenizer"  # our file of it, for an import


class RemoteCode(Family):
    model_types = {"manyheads": "Manyheads"}
    heads = {head: f"For{head}" for head in HEADS}
    takes_any = True

    def their_name(self, model: ModelConfig, name: str) -> str:
        return name

    def our_config(self, theirs: HfConfig) -> HfConfig:
        return theirs.get("settings", {})

    def misfits(self, model: ModelConfig, head: str) -> list[str]:
        own = {"attention": "multi_head", "feed_forward": "dense", "reversible": "False"}
        return [
            f"model.{key}={getattr(model, key)} (it takes {name})"
            for key, name in own.items()
            if str(getattr(model, key)) != name
        ]

    def their_config(self, model: ModelConfig, head: str, ids: dict[str, int]) -> HfConfig:
        sizes = {"d_k": model.key_size, "d_v": model.value_size, "kv_heads": model.key_heads, "norm_eps": model.epsilon}
        return super().their_config(model, head, ids) | {
            "auto_map": {
                "AutoConfig": f"{MODELING}.ManyheadsConfig",
                f"AutoModelFor{head}": f"{MODELING}.ManyheadsFor{head}",
            },
            "settings": model.model_dump(mode="json"),
            "sizes": sizes | {"two_texts": model.two_texts},
            "num_hidden_layers": model.decoder_layers or model.encoder_layers,
            "tie_word_embeddings": False,  # a shared matrix is stored once, under one name
            "use_cache": not model.word_positions,
        }
