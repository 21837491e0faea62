"""DistilBERT, to fill masks, to tag or to answer. Its classifier has a ReLU where ours has BERT's tanh."""

from manyheads.config.resolved import ModelSpec
from manyheads.interop.families.base import Family, HfConfig
from manyheads.interop.families.bert import Bert

_LAYER = "distilbert.transformer.layer.{0}"


class DistilBert(Bert):
    """DistilBERT, which is BERT with other names, and with no token types and no pooler."""

    model_types = {"distilbert": "DistilBert"}
    heads = {head: ending for head, ending in Bert.heads.items() if head != "SequenceClassification"}
    settings = Bert.settings | {"norm_eps": 1e-12}
    keys = {
        "n_layers": "encoder_layers",
        "dim": "d_model",
        "hidden_dim": "d_ff",
        "n_heads": "heads",
        "activation": "activation",
        "dropout": "dropout",
        "max_position_embeddings": "max_positions",
    }
    defaults = {"activation": "gelu", "dropout": 0.1}
    fixed = {}
    prefix = "distilbert."
    spare = ()
    names = {
        "embeddings.shared": "distilbert.embeddings.word_embeddings",
        "positions.source": "distilbert.embeddings.position_embeddings",
        "source_norm": "distilbert.embeddings.LayerNorm",
        **{f"*.#.self_attention.{part}": f"{_LAYER}.attention.{part[0]}_lin" for part in ("query", "key", "value")},
        "*.#.self_attention.out": f"{_LAYER}.attention.out_lin",
        "*.#.norms.self_attention": f"{_LAYER}.sa_layer_norm",
        "*.#.feed_forward.up": f"{_LAYER}.ffn.lin1",
        "*.#.feed_forward.down": f"{_LAYER}.ffn.lin2",
        "*.#.norms.feed_forward": f"{_LAYER}.output_layer_norm",
        "embeddings.labels": "classifier",
        "embeddings.shared.bias": "vocab_projector.bias",
        "transform.masked": "vocab_transform",
        "transform.masked.norm": "vocab_layer_norm",
    }
    aliases = Bert.span_head | {"distilbert.embeddings.word_embeddings.weight": ("vocab_projector.weight",)}

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        return Family.model_to_hf(self, model, head, ids) | {"attention_dropout": model.attention_dropout}
