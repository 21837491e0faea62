"""BERT, RoBERTa and XLM-RoBERTa, to fill masks, to classify, to tag or to answer."""

from typing import ClassVar

from manyheads.config.choice import TaskChoice
from manyheads.config.resolved import ModelSpec
from manyheads.data.tokenizers.bundle import Bundle
from manyheads.interop.families.base import Family, HfConfig, head_of, refusal
from manyheads.interop.hf_files import Tensors

_TRANSFORMS = {
    "MaskedLM": "masked",
    "SequenceClassification": "pooler",
    "TokenClassification": None,
    "QuestionAnswering": None,
}


def _body(prefix: str) -> dict[str, str]:
    """Return the table of names for the layers that BERT and RoBERTa share, under this prefix."""
    layer = prefix + "encoder.layer.{0}"
    return {
        "embeddings.shared": f"{prefix}embeddings.word_embeddings",
        "positions.source": f"{prefix}embeddings.position_embeddings",
        "positions.source.token_types": f"{prefix}embeddings.token_type_embeddings.weight",
        "source_norm": f"{prefix}embeddings.LayerNorm",
        **{f"*.#.self_attention.{part}": f"{layer}.attention.self.{part}" for part in ("query", "key", "value")},
        "*.#.self_attention.out": f"{layer}.attention.output.dense",
        "*.#.norms.self_attention": f"{layer}.attention.output.LayerNorm",
        "*.#.feed_forward.up": f"{layer}.intermediate.dense",
        "*.#.feed_forward.down": f"{layer}.output.dense",
        "*.#.norms.feed_forward": f"{layer}.output.LayerNorm",
        "embeddings.labels": "classifier",
    }


class Bert(Family):
    """BERT, with a head to fill masks, to classify, to tag or to answer."""

    model_types = {"bert": "Bert"}
    heads = {head: f"For{head}" for head in _TRANSFORMS}
    settings = {"decoder_layers": 0, "positions": "learned", "scale_embeddings": False, "pooling": "first"}
    settings |= {"embedding_norm": True, "attention_bias": True, "output_bias": True}
    keys = {
        "num_hidden_layers": "encoder_layers",
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "heads",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "layer_norm_eps": "norm_eps",
        "max_position_embeddings": "max_positions",
        "type_vocab_size": "token_types",
    }
    defaults = {"hidden_act": "gelu", "hidden_dropout_prob": 0.1, "layer_norm_eps": 1e-12, "type_vocab_size": 2}
    fixed = {"position_embedding_type": "absolute", "is_decoder": False}
    folded = {"output_bias": None}
    prefix = "bert."
    names = _body(prefix) | {
        "embeddings.shared.bias": "cls.predictions.bias",
        "transform.masked": "cls.predictions.transform.dense",
        "transform.masked.norm": "cls.predictions.transform.LayerNorm",
        "transform.pooler": "bert.pooler.dense",
    }
    span_head = {f"classifier.{kind}": (f"qa_outputs.{kind}",) for kind in ("weight", "bias")}
    aliases = span_head | {
        "bert.embeddings.word_embeddings.weight": ("cls.predictions.decoder.weight",),
        "cls.predictions.bias": ("cls.predictions.decoder.bias",),
    }
    spare: ClassVar[tuple[str, ...]] = ("transform.pooler.weight", "transform.pooler.bias")
    specials = {"pad": "[PAD]", "unk": "[UNK]", "bos": "[CLS]", "eos": "[SEP]", "mask": "[MASK]"}

    def model_from_hf(self, hf_config: HfConfig) -> HfConfig:
        if (kind := hf_config.get("problem_type")) not in (None, "single_label_classification"):
            raise refusal("problem_type", kind, ["single_label_classification"])
        values = super().model_from_hf(hf_config)
        values["max_positions"] -= self.skipped_positions
        return values | {"output_transform": _TRANSFORMS[self.head(hf_config)]}

    def completed(self, model: ModelSpec, tensors: Tensors) -> ModelSpec:
        """Leave out the head for masks if the model was saved without it, so that it can still be fine-tuned."""
        if model.output_transform == "masked" and self.hf_name(model, "transform.masked.weight") not in tensors:
            model = model.model_copy(update={"output_transform": None, "output_bias": False})
        return super().completed(model, tensors)

    def frames(self, bundle: Bundle, generation: HfConfig) -> HfConfig:
        return {"before": ([bundle.conventions.specials["bos"]], [])}

    def head_names(self, task: TaskChoice) -> dict[str, str]:
        return {name: other for name, (other,) in self.span_head.items() if head_of(task) == "QuestionAnswering"}

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        return super().model_to_hf(model, head, ids) | {
            "max_position_embeddings": model.max_positions + self.skipped_positions,
            "attention_probs_dropout_prob": model.attention_dropout,
        }


class Roberta(Bert):
    """RoBERTa and XLM-RoBERTa, which are BERT with other names for the heads and two unused positions."""

    model_types = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
    fixed = Bert.fixed | {"pad_token_id": 1}  # its positions count on from there
    prefix = "roberta."
    skipped_positions = 2
    spare = ()
    specials = Family.specials
    names = _body(prefix) | {
        "embeddings.shared.bias": "lm_head.bias",
        "transform.masked": "lm_head.dense",
        "transform.masked.norm": "lm_head.layer_norm",
        "transform.pooler": "classifier.dense",
    }
    aliases = Bert.span_head | {
        "roberta.embeddings.word_embeddings.weight": ("lm_head.decoder.weight",),
        "lm_head.bias": ("lm_head.decoder.bias",),
    }
    activations = {"gelu": "gelu"}  # its head has no other

    def hf_name(self, model: ModelSpec, name: str) -> str:
        if name.startswith("embeddings.labels.") and model.output_transform == "pooler":
            return name.replace("embeddings.labels", "classifier.out_proj")
        return super().hf_name(model, name)
