"""The `model` section of a config. The defaults are the paper's base model."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    model_validator,
)

from manyheads.config import limits
from manyheads.config.choice import (
    AttentionChoice,
    FeedForwardChoice,
)
from manyheads.config.section import (
    CountOrZero,
    ExpertCount,
    Fraction,
    LayerCount,
    Length,
    OneOrMore,
    Section,
    Width,
)


class LoraConfig(Section):
    rank: Width = 16
    alpha: PositiveFloat | None = None  # twice the rank
    targets: Annotated[OneOrMore[str], Field(min_length=1)] = ("*",)
    also: OneOrMore[str] = ()  # parts that are trained in full

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


class ModelConfig(Section):
    attention: AttentionChoice = AttentionChoice()
    feed_forward: FeedForwardChoice = FeedForwardChoice()
    encoder_layers: LayerCount = 6
    decoder_layers: LayerCount = 6
    d_model: Width = 512
    d_ff: Width = 2048
    heads: Width = 8
    kv_heads: Width | None = None
    d_k: Width | None = None
    d_v: Width | None = None
    dropout: Fraction = 0.1
    attention_dropout: Fraction = 0.0
    layer_drop: Fraction = 0.0
    norm: Literal["post", "pre"] = "post"
    reversible: bool = False
    norm_type: Literal["layer", "rms"] = "layer"
    norm_eps: Annotated[float, Field(gt=0, lt=1)] | None = None  # by the type
    embedding_norm: bool = False
    qk_norm: bool = False
    activation: Literal["relu", "gelu", "gelu_tanh", "swish", "swiglu", "geglu"] = "relu"
    bias: bool = True  # in the feed-forward
    attention_bias: bool = False
    output_bias: bool = False
    positions: Literal["sinusoidal", "learned", "rotary", "relative"] = "sinusoidal"
    sinusoids: Literal["paper", "marian", "fairseq"] = "paper"
    token_types: Annotated[int, Field(ge=0, le=limits.MOST_WIDTH)] = 0
    start_token: Literal["bos", "pad", "eos", "last"] = "bos"
    pooling: Literal["mean", "first"] = "mean"
    output_transform: Literal["masked", "pooler"] | None = None
    word_positions: bool = False
    init: Literal["xavier", "depth_scaled"] = "xavier"
    max_positions: Length = 1024
    tie_embeddings: bool | Literal["inputs"] = True
    scale_embeddings: bool = True
    scale_attention: bool = True
    scale_output: bool = False
    window: Width | None = None
    global_tokens: Annotated[int, Field(ge=0, le=limits.MOST_WIDTH)] = 0
    random_blocks: Annotated[int, Field(ge=0, le=limits.MOST_WIDTH)] = 0
    block_size: Width = 64
    experts: ExpertCount = 0
    experts_per_token: Annotated[ExpertCount, Field(gt=0)] = 1
    expert_every: Annotated[LayerCount, Field(gt=0)] = 2
    shared_experts: ExpertCount = 0
    expert_dropout: Fraction = 0.0
    expert_scale: PositiveFloat = 1.0
    origin: str | None = None  # the `model_type` in transformers, if it was imported
    labels: CountOrZero = 0  # outputs that are not the tokenizer's pieces: see `Config.with_labels`
    two_texts: bool = Field(False, exclude=True)  # whether the task's input is a pair
    lora: LoraConfig | None = Field(None, exclude=True)  # a copy of `train.lora`

    @property
    def epsilon(self) -> float:
        return self.norm_eps or (1e-5 if self.norm_type == "layer" else 1e-6)

    @property
    def is_gated(self) -> bool:
        return self.activation.endswith("glu")

    def matrix_of(self, role: str) -> str:
        """The name of the vocabulary matrix that serves as `source`, `target` or `output`."""
        if self.labels and role != "source":
            return "labels"
        is_own = not self.tie_embeddings or (self.tie_embeddings == "inputs" and role == "output")
        return role if is_own else "shared"

    def has_experts(self, number: int) -> bool:
        """Whether the layer with this number in its stack has them."""
        return self.experts > 0 and (number + 1) % self.expert_every == 0

    def feed_forward_of(self, number: int) -> FeedForwardChoice:
        return FeedForwardChoice(name="experts") if self.has_experts(number) else self.feed_forward

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def key_size(self) -> int:
        return self.d_k or self.d_model // self.heads

    @property
    def value_size(self) -> int:
        return self.d_v or self.d_model // self.heads

    @property
    def depth(self) -> int:
        """The layers that a pipeline shares out: the encoder's, the decoder's, then the output projection."""
        return self.encoder_layers + self.decoder_layers + 1

    @model_validator(mode="after")
    def _heads_have_a_size(self) -> Self:
        if self.d_model % self.heads and not (self.d_k and self.d_v):
            raise ValueError(
                f"model.heads={self.heads} does not divide model.d_model={self.d_model}: "
                "change one, or set model.d_k and model.d_v"
            )
        if self.positions == "rotary" and self.key_size % 2:
            raise ValueError(
                f"model.positions=rotary turns pairs of features, so model.d_k={self.key_size} must be even"
            )
        if self.heads % self.key_heads:
            raise ValueError(f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}")
        if self.sinusoids != "paper" and self.positions != "sinusoidal":
            raise ValueError(f"model.sinusoids={self.sinusoids} needs model.positions=sinusoidal")
        if self.sinusoids == "fairseq" and (self.d_model % 2 or self.d_model < 4):
            raise ValueError("model.sinusoids=fairseq needs an even model.d_model of 4 or more")
        if self.reversible and self.norm != "pre":
            raise ValueError("model.reversible needs model.norm=pre")
        if self.token_types and self.positions != "learned":
            raise ValueError("model.token_types needs model.positions=learned")
        if (self.global_tokens or self.random_blocks) and not self.window:
            raise ValueError("model.global_tokens and model.random_blocks add to a window: also set model.window")
        return self

    @model_validator(mode="after")
    def _experts_are_there(self) -> Self:
        if self.feed_forward.name == "experts":
            raise ValueError("model.experts and model.expert_every choose the layers with experts: set those")
        if not self.experts:
            if self.experts_per_token > 1 or self.shared_experts or self.expert_dropout:
                raise ValueError("model.experts_per_token, shared_experts and expert_dropout need model.experts")
        elif self.experts_per_token > self.experts:
            raise ValueError(f"model.experts_per_token={self.experts_per_token} is over model.experts={self.experts}")
        elif self.expert_every > max(self.encoder_layers, self.decoder_layers):
            raise ValueError(f"model.expert_every={self.expert_every} leaves no layer with experts: lower it")
        return self
