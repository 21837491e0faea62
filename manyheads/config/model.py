"""The `model` section of a config. The defaults are the paper's base model."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationError,
    field_validator,
    model_validator,
)

from manyheads.config import limits
from manyheads.config.choice import (
    AttentionChoice,
    FeedForwardChoice,
    LayerChoice,
    PositionsChoice,
)
from manyheads.config.policy import setting
from manyheads.config.section import (
    ExpertCount,
    Fraction,
    LayerCount,
    Length,
    OneOrMore,
    Section,
    Width,
)
from manyheads.wording import shortened

_Windows = Width | Annotated[tuple[Width | None, ...], Field(min_length=1)] | None


class LoraConfig(Section):
    """The low-rank adapters that are trained in place of a model's weights."""

    rank: Width = setting(16, "The rank of each adapter.")
    alpha: PositiveFloat | None = setting(
        None, "The adapters are scaled by `alpha / rank`. By default it is twice the rank."
    )
    targets: Annotated[OneOrMore[str], Field(min_length=1)] = setting(
        ("*",), "The projections or the parts of the model that get adapters."
    )
    also: OneOrMore[str] = setting((), "The parts that are trained in full.")

    @property
    def scale(self) -> float:
        """The factor on the product of an adapter's two matrices."""
        return self.alpha / self.rank if self.alpha else 2.0


class ModelConfig(Section):
    """The shape of the model, as the user gives it."""

    attention: AttentionChoice = setting(
        AttentionChoice(),
        "The self-attention of every layer: `multi_head`, `linformer`, `performer`, `reformer` or your own class.",
        free_in_fine_tune=True,
    )
    feed_forward: FeedForwardChoice = setting(
        FeedForwardChoice(),
        "The feed-forward of every layer that has no experts: `dense` or your own class.",
        free_in_fine_tune=True,
    )
    encoder_layers: LayerCount = setting(6, "The depth of the encoder. It becomes 0 if the task uses none.")
    decoder_layers: LayerCount = setting(6, "The depth of the decoder. It becomes 0 if the task uses none.")
    d_model: Width = setting(512, "The width of the model.")
    d_ff: Width = setting(2048, "The inner width of the feed-forward.")
    heads: Width = setting(8, "The number of attention heads.")
    kv_heads: Width | None = setting(
        None, "The number of key and value heads. Fewer than the default, `heads`, gives grouped-query attention."
    )
    d_k: Width | None = setting(None, "A head's size for queries and keys. By default it is `d_model / heads`.")
    d_v: Width | None = setting(None, "A head's size for values. By default it is `d_model / heads`.")
    dropout: Fraction = setting(
        0.1,
        "The dropout rate on each sublayer's output, and on the sum of embedding and position.",
        on_resume="phase",
        free_in_fine_tune=True,
        only_in_training=True,
    )
    attention_dropout: Fraction = setting(
        0.0,
        "The dropout rate on the attention weights. Its masks repeat only on the same layout.",
        free_in_fine_tune=True,
        only_in_training=True,
    )
    layer_drop: Fraction = setting(
        0.0, "The chance that a training step skips a layer.", free_in_fine_tune=True, only_in_training=True
    )
    guided_alignment: NonNegativeFloat = setting(
        0.0,
        "Above 0, one head learns the corpora's `alignments`, by a loss with this weight.",
        free_in_fine_tune=True,
        only_in_training=True,
        needs_task=True,
    )
    norm: Literal["post", "pre"] = setting(
        "post",
        "Whether norms come after each sublayer (`post`) or before it (`pre`). `pre` adds a norm at the end of each "
        "stack.",
    )
    reversible: bool = setting(False, "Use reversible layers, which keep no activations.")
    norm_type: Literal["layer", "rms"] = setting("layer", "`layer` for LayerNorm, or `rms` for RMSNorm.")
    output_norms: bool = setting(False, "Also normalise each sublayer's output before it is added, as Gemma does.")
    zero_centred_norms: bool = setting(False, "Have each RMSNorm multiply by 1 plus its weight, as Gemma's do.")
    norm_eps: Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None, "What the norms add to the variance. By default it is 1e-5, and 1e-6 for `rms`."
    )
    embedding_norm: bool = setting(False, "Normalise the sum of embedding and position, as BART and BERT do.")
    qk_norm: bool | Literal["self"] = setting(
        False,
        "Applies RMSNorm to each head's queries and keys. `self` leaves cross-attention out, as an export to "
        "CTranslate2 needs.",
    )
    activation: Literal["relu", "gelu", "gelu_tanh", "swish", "swiglu", "geglu"] = setting(
        "relu",
        "The feed-forward's activation: `relu`, `gelu`, `gelu_tanh`, `swish`, or the gated `swiglu` and `geglu` "
        "(tanh GELU, as in T5), which add a matrix of `d_ff` rows.",
    )
    bias: bool = setting(True, "Whether the feed-forward has biases.")
    attention_bias: bool | Literal["qkv"] = setting(
        False, "Whether the attention's projections have biases. `qkv` leaves the output's out, as Qwen 2 does."
    )
    output_bias: bool = setting(False, "Whether the output projection has a bias.")
    positions: PositionsChoice = setting(
        PositionsChoice(),
        "`sinusoidal` or `learned` positions are added to the embeddings. Self-attention applies `rotary` or "
        "`relative` ones (T5's bias: 32 buckets up to distance 128). It can also be your own class.",
    )
    sinusoids: Literal["paper", "marian", "fairseq"] = setting(
        "paper",
        "For imports: `marian` has all the sines before the cosines. So has `fairseq`, which also counts from 2 and "
        "spaces its waves differently.",
    )
    token_types: Annotated[int, Field(ge=0, le=limits.MOST_WIDTH)] = setting(
        0, "The rows of BERT's table of token types. The second text of a pair is of the second type."
    )
    start_token: Literal["bos", "pad", "eos", "last"] = setting(
        "bos",
        "What the decoder starts from: `bos`, `eos`, the `last` token of the target's frame as in mBART, or `pad`, "
        "whose embedding then never changes.",
    )
    pooling: Literal["mean", "first"] = setting(
        "mean", "Whether a text's or a word's label comes from the `mean` of its tokens or from the `first`."
    )
    output_transform: Literal["masked", "pooler"] | None = setting(
        None, "BERT's layer before the output projection: `masked` for masks, or `pooler` for a text's label."
    )
    word_positions: bool = setting(
        False, "For parsing: add sinusoids that count words, on both sides.", needs_task=True
    )
    init: Literal["xavier", "depth_scaled"] = setting(
        "xavier",
        "The initialisation. `depth_scaled` divides each sublayer's last matrix by the square root of the number of "
        "sublayers in its stack.",
        free_in_fine_tune=True,
        only_in_training=True,
    )
    max_positions: Length = setting(1024, "The longest input or output, in tokens.")
    tie_embeddings: bool | Literal["inputs", "target"] = setting(
        True,
        "With true, both embeddings and the output projection share one matrix. With `inputs`, only the two "
        "embeddings do, and with `target` only the decoder's and the output. With false, none do.",
    )
    scale_embeddings: bool = setting(True, "Multiply the embeddings by sqrt(d_model).")
    scale_attention: bool = setting(True, "Divide the attention scores by sqrt(d_k).")
    attention_scalar: PositiveFloat | None = setting(
        None, "Divide the attention scores by the root of this number, in place of that of `d_k`."
    )
    attention_cap: PositiveFloat | None = setting(
        None, "Squash the attention scores below this, by `cap * tanh(x / cap)`. Attention then has no fused kernel."
    )
    logit_cap: PositiveFloat | None = setting(None, "Squash the logits below this, in the same way.")
    scale_output: bool = setting(False, "Divide the logits by sqrt(d_model), as the original T5 does.")
    window: _Windows = setting(
        None,
        "How many tokens to each side self-attention sees. A list is repeated over each stack's layers, so `[64, "
        "null]` gives every other layer the whole text.",
        free_in_fine_tune=True,
    )
    encoder_window: _Windows = setting(
        None, "The encoder's own `window`, if it is not the decoder's.", free_in_fine_tune=True
    )
    global_tokens: Annotated[int, Field(ge=0, le=limits.MOST_WIDTH)] = setting(
        0, "With a window, the first this many tokens see all others and are seen by all.", free_in_fine_tune=True
    )
    random_blocks: Annotated[int, Field(ge=0, le=limits.MOST_WIDTH)] = setting(
        0,
        "With a window, each block of tokens also sees this many blocks that are drawn at random.",
        free_in_fine_tune=True,
    )
    block_size: Width = setting(64, "The tokens in a block of sparse attention.", free_in_fine_tune=True)
    experts: ExpertCount = setting(0, "The number of experts in each layer that has them.")
    experts_per_token: Annotated[ExpertCount, Field(gt=0)] = setting(
        1, "The number of experts that each token is sent to."
    )
    expert_every: Annotated[LayerCount, Field(gt=0)] = setting(2, "One layer in this many has experts.")
    shared_experts: ExpertCount = setting(0, "The number of further experts that every token passes through.")
    expert_dropout: Fraction = setting(
        0.0, "The dropout rate on the experts' outputs.", free_in_fine_tune=True, only_in_training=True
    )
    expert_scale: PositiveFloat = setting(
        1.0, "Multiplies the experts' outputs, as NLLB-MoE does to make up for its dropout."
    )
    origin: str | None = setting(
        None, "The `model_type` that it was imported from, which an export goes back to.", only_in_training=True
    )

    @property
    def epsilon(self) -> float:
        """What the norms add to the variance."""
        return self.norm_eps or (1e-5 if self.norm_type == "layer" else 1e-6)

    def has_qk_norm(self, is_cross_attention: bool) -> bool:
        """Return whether this kind of attention normalises its queries and keys."""
        return self.qk_norm is True if is_cross_attention else bool(self.qk_norm)

    @property
    def is_gated(self) -> bool:
        """Whether the feed-forward's activation has a gate, and so a third matrix."""
        return self.activation.endswith("glu")

    @property
    def key_heads(self) -> int:
        """The number of key and value heads."""
        return self.kv_heads or self.heads

    @property
    def key_size(self) -> int:
        """A head's size for queries and keys."""
        return self.d_k or self.d_model // self.heads

    @property
    def score_scale(self) -> float:
        """The factor that the attention scores are multiplied by."""
        return (self.attention_scalar or self.key_size) ** -0.5 if self.scale_attention else 1.0

    @property
    def value_size(self) -> int:
        """A head's size for values."""
        return self.d_v or self.d_model // self.heads

    @property
    def depth(self) -> int:
        """The layers that a pipeline shares out: the encoder's, the decoder's, then the output projection."""
        return self.encoder_layers + self.decoder_layers + 1

    @property
    def layers(self) -> tuple["LayerSpec", ...]:
        """What each layer is made of: the encoder's layers, and then the decoder's."""
        return _layer_specs(self)

    @property
    def aligning_layer(self) -> int:
        """The number of the decoder layer that `guided_alignment` guides: the last but one, as in Garg et al."""
        return max(self.decoder_layers - 2, 0)

    @property
    def has_windows(self) -> bool:
        """Whether the self-attention of any layer is limited to a window."""
        return bool(self.window or self.encoder_window) and any(layer.window for layer in self.layers)

    @field_validator("window", mode="wrap")
    @classmethod
    def _is_a_window_or_a_list(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        """Explain a wrong value once, and not for each form that it could have had."""
        try:
            return validate(given)
        except ValidationError:
            raise ValueError(
                f"model.window={shortened(str(given))} must be a number from 1 to the limit of {limits.MOST_WIDTH:,}, "
                "or a list of those and null, such as [64, null]"
            ) from None

    @model_validator(mode="before")
    @classmethod
    def _without_the_count_of_labels(cls, values: Any) -> Any:
        """Up to format 2, a run's config has `labels: 0` here. The count is a fact of the data, and no setting."""
        if "labels" in cls.model_fields or not isinstance(values, dict) or "labels" not in values:
            return values
        if str(values["labels"]) != "0":
            raise ValueError("model.labels is counted from the data: leave it out, and list any labels as data.labels")
        return {key: value for key, value in values.items() if key != "labels"}

    @model_validator(mode="after")
    def _heads_have_a_size(self) -> Self:
        if self.d_model % self.heads and not (self.d_k and self.d_v):
            raise ValueError(
                f"model.heads={self.heads} does not divide model.d_model={self.d_model}: "
                "change one, or set model.d_k and model.d_v"
            )
        if self.heads % self.key_heads:
            raise ValueError(f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}")
        return self

    @model_validator(mode="after")
    def _no_key_is_without_effect(self) -> Self:
        if self.sinusoids != "paper" and self.positions.name != "sinusoidal":
            raise ValueError(f"model.sinusoids={self.sinusoids} needs model.positions=sinusoidal")
        if self.zero_centred_norms and self.norm_type != "rms":
            raise ValueError("model.zero_centred_norms needs model.norm_type=rms")
        if self.attention_scalar and not self.scale_attention:
            raise ValueError("model.attention_scalar needs model.scale_attention=true")
        if self.token_types and self.positions.name != "learned":
            raise ValueError("model.token_types needs model.positions=learned")
        if (self.global_tokens or self.random_blocks) and not self.has_windows:
            raise ValueError("model.global_tokens and model.random_blocks add to a window: also set model.window")
        if isinstance(self.window, tuple) and any(self.window) and not self.has_windows:
            raise ValueError("no stack is deep enough to reach a window of model.window: shorten the list")
        if self.feed_forward.name == "experts":
            raise ValueError("model.experts and model.expert_every choose the layers with experts: set those")
        if not self.experts and (self.experts_per_token > 1 or self.shared_experts or self.expert_dropout):
            raise ValueError("model.experts_per_token, shared_experts and expert_dropout need model.experts")
        if self.experts and self.expert_every > max(self.encoder_layers, self.decoder_layers):
            raise ValueError(f"model.expert_every={self.expert_every} leaves no layer with experts: lower it")
        return self


class LayerSpec(NamedTuple):
    """One layer of the encoder or the decoder. Whatever differs between layers is settled here."""

    stack: str  # `encoder` or `decoder`
    number: int  # within its stack, from 0
    is_last: bool  # of its stack
    kind: LayerChoice
    attention: AttentionChoice
    window: int | None  # of its self-attention
    has_cross_attention: bool
    is_guided: bool  # whether the first head of its cross-attention learns given alignments
    feed_forward: FeedForwardChoice

    @property
    def name(self) -> str:
        """The name of its module, such as `decoder.3`."""
        return f"{self.stack}.{self.number}"

    @property
    def sublayers(self) -> tuple[str, ...]:
        """The names of its sublayers, in the order that they run."""
        if self.has_cross_attention:
            return "self_attention", "cross_attention", "feed_forward"
        return "self_attention", "feed_forward"

    @property
    def has_experts(self) -> bool:
        return self.feed_forward.name == "experts"


@cache
def _layer_specs(model: ModelConfig) -> tuple[LayerSpec, ...]:
    """Work out each layer's spec. It is cached, since the planner asks thousands of times."""
    kind = LayerChoice(name="reversible" if model.reversible else "residual")
    experts = FeedForwardChoice.model_construct(name="experts")
    specs = []
    for stack, depth in (("encoder", model.encoder_layers), ("decoder", model.decoder_layers)):
        given = model.encoder_window if stack == "encoder" and model.encoder_window else model.window
        windows = given if isinstance(given, tuple) else (given,)
        for number in range(depth):
            has_experts = model.experts > 0 and (number + 1) % model.expert_every == 0
            spec = LayerSpec(
                stack=stack,
                number=number,
                is_last=number == depth - 1,
                kind=kind,
                attention=model.attention,
                window=windows[number % len(windows)],
                has_cross_attention=stack == "decoder" and model.encoder_layers > 0,
                is_guided=stack == "decoder" and number == model.aligning_layer and model.guided_alignment > 0,
                feed_forward=experts if has_experts else model.feed_forward,
            )
            specs.append(spec)
    return tuple(specs)
