"""M2M100, NLLB, which is one, and NLLB-MoE."""

import re
from functools import partial
from typing import Any

import numpy as np

from manyheads.config.resolved import ModelSpec
from manyheads.data.tokenizers.bundle import LANGUAGE, Bundle
from manyheads.errors import UserError
from manyheads.interop.families.bart import LAYER, BartLike
from manyheads.interop.families.base import HfConfig, refusal
from manyheads.interop.hf_files import Tensors

_CODE = r"__\w+__|[a-z]{3}_[A-Z][a-z]{3}"  # M2M100's or NLLB's


class M2M100(BartLike):
    """M2M100 and NLLB, which put a language's code before each source and each target."""

    model_types = {"m2m_100": "M2M100"}
    settings = {"attention_bias": True, "norm": "pre", "sinusoids": "fairseq"}
    defaults = BartLike.defaults | {"activation_function": "relu", "scale_embedding": True}
    fixed = {"pad_token_id": 1}  # its positions count on from there

    def frames(self, bundle: Bundle, generation: HfConfig) -> HfConfig:
        if bundle.json("tokenizer_config.json").get("legacy_behaviour"):
            raise refusal("legacy_behaviour", True, [False])
        codes = [token for token in bundle.conventions.added if re.fullmatch(_CODE, token)]
        if not codes:
            raise UserError("has no language codes among its tokenizer's additional_special_tokens")
        return {"languages": codes, "before": ([LANGUAGE], [LANGUAGE])}


class NllbMoe(M2M100):
    """NLLB-MoE, which is NLLB with experts in some layers.

    Its experts have a capacity in training, and ours drop no token. Outside training it has none either.
    """

    model_types = {"nllb-moe": "NllbMoe"}
    settings = M2M100.settings | {"experts_per_token": 2}
    keys = M2M100.keys | {
        "num_experts": "experts",
        "encoder_sparse_step": "expert_every",
        "decoder_sparse_step": "expert_every",
    }
    defaults = M2M100.defaults | {"moe_token_dropout": 0.2, "encoder_sparse_step": 4, "decoder_sparse_step": 4}
    fixed = M2M100.fixed | {"second_expert_policy": "all", "moe_eval_capacity_token_fraction": 1.0}
    names = M2M100.names | {
        "*.#.norms.cross_attention": f"{LAYER}.cross_attention_layer_norm",
        "*.#.norms.feed_forward": f"{LAYER}.ff_layer_norm",
        **{
            f"*.#.cross_attention.{part}": f"{LAYER}.cross_attention.{part[0]}_proj"
            for part in ("query", "key", "value")
        },
        "*.#.cross_attention.out": f"{LAYER}.cross_attention.out_proj",
        "*.#.feed_forward.up": f"{LAYER}.ffn.fc1",
        "*.#.feed_forward.down": f"{LAYER}.ffn.fc2",
        "*.#.feed_forward.router": f"{LAYER}.ffn.router.classifier",
        "*.#.feed_forward.experts.#.up": LAYER + ".ffn.experts.expert_{1}.fc1",
        "*.#.feed_forward.experts.#.down": LAYER + ".ffn.experts.expert_{1}.fc2",
    }

    def model_from_hf(self, hf_config: HfConfig) -> HfConfig:
        """Turn its `moe_token_dropout` into both a dropout rate and a scale.

        It drops experts' outputs without scaling up the rest, and scales them down outside training.
        """
        rate = hf_config["moe_token_dropout"]
        return super().model_from_hf(hf_config) | {"expert_dropout": rate, "expert_scale": round(1 - rate, 12)}

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        """Also turn on the router's bias, since fine-tuning balances the experts by that."""
        further = {"moe_token_dropout": round(1 - model.expert_scale, 12), "router_bias": True}
        return super().model_to_hf(model, head, ids) | further

    def mend(self, loaded: Any) -> str:
        """Replace the `forward` of each layer's experts, which sends tokens to the wrong ones."""
        for module in loaded.modules():
            if type(module).__name__ == "NllbMoeExperts":
                module.forward = partial(_routed, module)
        return "\ntransformers 5.27 sends this family's tokens to the wrong experts, and the check corrected that."

    def read(self, tensors: Tensors, model: ModelSpec, name: str) -> np.ndarray:
        if name.endswith(".router.bias") and self.hf_name(model, name) not in tensors:
            return np.zeros(model.experts, np.float32)
        return super().read(tensors, model, name)


def _routed(experts: Any, x: Any, _first_choices: Any, gates: Any) -> Any:
    """Return the sum of every expert's output times its gate. It takes the place of `NllbMoeExperts.forward`."""
    modules = (experts[f"expert_{number}"] for number in range(experts.num_experts))
    outputs = (expert(x) * gates[:, number, None] for number, expert in enumerate(modules))
    return sum(outputs) * (1 - experts.moe_token_dropout)
