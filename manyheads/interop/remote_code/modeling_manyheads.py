"""A Transformer that was trained with manyheads, for transformers. config.json has its settings.

States are [sentences, tokens, d_model]. A mask is [sentences, tokens], and is false at padding.
"""

import math
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers import modeling_outputs as outputs

# transformers has renamed this argument and output.
CACHE = "cache" if "cache" in outputs.CausalLMOutputWithPast.__annotations__ else "past_key_values"
SIDES = {"encoder": "source", "decoder": "target"}
ACTIVATIONS: dict[str, Any] = {"relu": F.relu, "gelu": F.gelu, "swish": F.silu, "swiglu": F.silu}
ACTIVATIONS |= dict.fromkeys(("gelu_tanh", "geglu"), lambda x: F.gelu(x, approximate="tanh"))


class ManyheadsConfig(PretrainedConfig):
    """The model's config. It has the keys of manyheads' `model` under `settings`, and more under `sizes`."""

    model_type = "manyheads"


def new_norm(settings: Any) -> nn.Module:
    """Return a new norm over d_model, of the model's type."""
    norm_class = nn.LayerNorm if settings.norm_type == "layer" else nn.RMSNorm
    return norm_class(settings.d_model, settings.norm_eps)


def new_position_table(settings: Any) -> nn.Module:
    """Return a new table of learned positions or of relative biases, which also holds any token types."""
    shape = (settings.max_positions, settings.d_model) if settings.positions == "learned" else (32, settings.heads)
    table: Any = nn.Embedding(*shape)
    types = settings.token_types
    table.token_types = nn.Parameter(torch.zeros(types, settings.d_model)) if types else None
    return table


def sinusoids(places: Tensor, size: int, layout: str = "paper", base: float = 10000) -> Tensor:
    """Return `size` sines and cosines for each place, in fp64 and in the layout `paper`, `marian` or `fairseq`."""
    features = torch.arange(size, device=places.device)
    features = features if layout == "paper" else torch.cat([features[::2], features[1::2]])
    first, span = (2, size - 2) if layout == "fairseq" else (0, size)
    angles = (places[..., None].double() + first) / base ** ((features - features % 2).double() / span)
    return torch.where(features % 2 == 0, angles.sin(), angles.cos())


def rotated(x: Tensor, places: Tensor, base: float) -> Tensor:
    """Return queries or keys [sentences, heads, tokens, d_k] with rotary positions applied."""
    sin, cos = sinusoids(places, x.shape[-1], base=base)[:, None].to(x.dtype).unflatten(-1, (-1, 2)).unbind(-1)
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def buckets(ahead: Tensor, causal: bool) -> Tensor:
    """Return which of T5's 32 buckets, for distances up to 128, holds each key that is so far `ahead` of its query."""
    near, distance = (16, (-ahead).clamp(min=0)) if causal else (8, ahead.abs())
    far = near + (distance.clamp(min=near).double() / near).log() / math.log(128 / near) * near + 1e-9
    bucket = torch.where(distance < near, distance, far.long().clamp(max=2 * near - 1))
    return bucket if causal else torch.where(ahead > 0, bucket + 16, bucket)


def hashed(x: Tensor) -> Tensor:
    """Return a 32-bit hash of each integer, from which random blocks are drawn."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)


def sparse_pattern(settings: Any, window: int, queries: Tensor, keys: Tensor, lengths: Tensor | None) -> Tensor:
    """Return whether each query's place may see each key's: in its window, as a global token, or in a random block.

    A decoder has no `lengths`.
    """
    allowed = ((queries - keys).abs() <= window) | (keys < settings.global_tokens) | (queries < settings.global_tokens)
    blocks = queries // settings.block_size
    choices = blocks.clamp(min=1) if lengths is None else -(-lengths // settings.block_size)
    for draw in range(settings.random_blocks):
        allowed = allowed | (keys // settings.block_size == hashed(hashed(blocks + 1) + draw) % choices)
    return allowed


class Attention(nn.Module):
    """Multi-head attention, to a stack's own tokens or to the source's."""

    def __init__(self, settings: Any, has_norms: bool) -> None:
        super().__init__()
        self.settings = settings
        bias = settings.attention_bias
        self.query = nn.Linear(settings.d_model, settings.heads * settings.d_k, bias)
        self.key = nn.Linear(settings.d_model, settings.kv_heads * settings.d_k, bias)
        self.value = nn.Linear(settings.d_model, settings.kv_heads * settings.d_v, bias)
        self.out = nn.Linear(settings.heads * settings.d_v, settings.d_model, bias is True)
        self.query_norm = nn.RMSNorm(settings.d_k, 1e-6) if has_norms else nn.Identity()
        self.key_norm = nn.RMSNorm(settings.d_k, 1e-6) if has_norms else nn.Identity()

    def forward(self, x: Tensor, seen: Tensor, mask: Tensor, places: Tensor | None, cache: Any, layer: int) -> Tensor:
        """Attend from `x`. `seen` gives the keys and values that the cache lacks. `mask` is added to the scores."""
        settings = self.settings
        queries = self.query_norm(self.query(x).unflatten(2, (settings.heads, -1)).transpose(1, 2))
        keys = self.key(seen).unflatten(2, (settings.kv_heads, settings.d_k)).transpose(1, 2)
        values = self.value(seen).unflatten(2, (settings.kv_heads, settings.d_v)).transpose(1, 2)
        keys = self.key_norm(keys)
        if settings.positions == "rotary" and places is not None:
            queries = rotated(queries, places, settings.rotary_base)
            keys = rotated(keys, places, settings.rotary_base)
        if cache is not None:
            keys, values = cache.update(keys, values, layer)
        y = F.scaled_dot_product_attention(
            queries,
            keys,
            values,
            mask,
            dropout_p=settings.attention_dropout if self.training else 0.0,
            scale=None if settings.scale_attention else 1.0,
            enable_gqa=settings.kv_heads < settings.heads,
        )
        return self.out(y.transpose(1, 2).flatten(2))


class Dense(nn.Module):
    """A feed-forward network of `d_ff` units, which is gated if its activation is a GLU."""

    def __init__(self, settings: Any, d_ff: int) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[settings.activation]
        self.gate = nn.Linear(settings.d_model, d_ff, settings.bias) if settings.activation.endswith("glu") else None
        self.up = nn.Linear(settings.d_model, d_ff, settings.bias)
        self.down = nn.Linear(d_ff, settings.d_model, settings.bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate:
            return self.down(self.activation(self.gate(x)) * self.up(x))
        return self.down(self.activation(self.up(x)))


class Experts(nn.Module):
    """A mixture of feed-forward networks, of which a router chooses some for each token."""

    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.settings = settings
        self.router = nn.Linear(settings.d_model, settings.experts)
        self.experts = nn.ModuleList(Dense(settings, settings.d_ff) for _ in range(settings.experts))
        self.shared = Dense(settings, settings.shared_experts * settings.d_ff) if settings.shared_experts else None

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        per_token = self.settings.experts_per_token
        logits = F.linear(rows.float(), self.router.weight.float(), self.router.bias.float())
        gates, chosen = logits.softmax(1).topk(per_token)
        if per_token > 1:
            gates = gates / gates.sum(1, keepdim=True)
        gates = self.settings.expert_scale * gates.to(x.dtype)
        y = self.shared(rows) if self.shared else torch.zeros_like(rows)
        for number in chosen.unique().tolist():
            tokens, slots = (chosen == number).nonzero(as_tuple=True)
            y = y.index_add(0, tokens, self.experts[number](rows[tokens]) * gates[tokens, slots, None])
        return y.view_as(x)


class Layer(nn.Module):
    """One layer of a stack: self-attention, attention to the source if it has one, and a feed-forward network."""

    def __init__(self, settings: Any, number: int, has_source: bool) -> None:
        super().__init__()
        self.settings = settings
        self.number = number
        self.self_attention = Attention(settings, bool(settings.qk_norm))
        self.cross_attention = Attention(settings, settings.qk_norm is True) if has_source else None
        has_experts = settings.experts and (number + 1) % settings.expert_every == 0
        self.feed_forward = Experts(settings) if has_experts else Dense(settings, settings.d_ff)
        self.norms = nn.ModuleDict({name: new_norm(settings) for name, _ in list(self.named_children())})

    def forward(self, x: Tensor, mask: Tensor, places: Tensor, cache: Any, source: tuple | None) -> Tensor:
        """Run the layer. `source` has the encoder's states that are not cached yet, their mask and their cache."""
        x = self.add("self_attention", x, lambda x: self.self_attention(x, x, mask, places, cache, self.number))
        attend = self.cross_attention
        if source and attend:
            memory, memory_mask, memory_cache = source
            x = self.add(
                "cross_attention", x, lambda x: attend(x, memory, memory_mask, None, memory_cache, self.number)
            )
        return self.add("feed_forward", x, self.feed_forward)

    def add(self, name: str, x: Tensor, sublayer: Any) -> Tensor:
        """Return `x` plus a sublayer's output, with the norm of that name before the sublayer or after the sum."""
        norm = self.norms[name]
        is_pre_norm = self.settings.norm == "pre"
        x = x + F.dropout(sublayer(norm(x) if is_pre_norm else x), self.settings.dropout, self.training)
        return x if is_pre_norm else norm(x)


class ManyheadsModel(PreTrainedModel):
    """The embeddings, stacks and output layer that all the classes below share. Each of those adds a `forward`."""

    config_class = ManyheadsConfig
    embeddings: Any
    positions: Any
    transform: Any

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        settings = SimpleNamespace(**config.settings | config.sizes)
        self.settings = settings
        self.embeddings = nn.ModuleDict()
        self.positions = nn.ModuleDict()
        self.transform = nn.ModuleDict()
        depths = {stack: getattr(settings, f"{stack}_layers") for stack in SIDES}
        stacks = {stack: depth for stack, depth in depths.items() if depth}
        for role in [*(SIDES[stack] for stack in stacks), "output"]:
            name = self.matrix_of(role)
            rows = settings.labels if name == "labels" else config.vocab_size
            self.embeddings[name] = nn.Embedding(rows, settings.d_model)
        output = self.embeddings[self.matrix_of("output")]
        output.bias = nn.Parameter(torch.zeros(len(output.weight))) if settings.output_bias else None
        for stack, depth in stacks.items():
            has_source = stack == "decoder" and "encoder" in stacks
            self.add_module(stack, nn.ModuleList(Layer(settings, number, has_source) for number in range(depth)))
            self.add_module(f"{stack}_norm", new_norm(settings) if settings.norm == "pre" else nn.Identity())
            self.add_module(f"{SIDES[stack]}_norm", new_norm(settings) if settings.embedding_norm else nn.Identity())
            if settings.positions in ("learned", "relative"):
                self.positions[SIDES[stack]] = new_position_table(settings)
        if settings.output_transform:
            transform: Any = nn.Linear(settings.d_model, settings.d_model)
            transform.norm = new_norm(settings) if settings.output_transform == "masked" else None
            self.transform[settings.output_transform] = transform
        self.post_init()

    def matrix_of(self, role: str) -> str:
        """Return the name of the embedding matrix that serves as `source`, `target` or `output`."""
        if self.settings.labels and role != "source":
            return "labels"
        tied = self.settings.tie_embeddings
        has_its_own = not tied or (tied == "inputs" and role == "output")
        return role if has_its_own else "shared"

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings[self.matrix_of("source" if self.settings.encoder_layers else "target")]

    def embed(self, side: str, ids: Tensor, places: Tensor) -> Tensor:
        """Return a stack's input states: the embeddings of `ids`, with any positions and token types added."""
        settings = self.settings
        x = self.embeddings[self.matrix_of(side)](ids) * (settings.d_model**0.5 if settings.scale_embeddings else 1)
        if settings.positions == "sinusoidal":
            x = x + sinusoids(places, settings.d_model, settings.sinusoids).to(x.dtype)
        elif settings.positions == "learned":
            x = x + self.positions[side](places)
        if settings.token_types:  # the second text of a pair follows an end token
            ends = (ids == self.config.eos_token_id).long()
            if not settings.two_texts:
                ends = torch.zeros_like(ends)
            ends_before = ends.cumsum(1) - ends
            x = x + self.positions[side].token_types[ends_before.clamp(max=min(settings.token_types, 2) - 1)]
        if settings.word_positions:
            moves = torch.isin(ids, ids.new_tensor(self.config.word_marks[side])) & (places > 0)
            x = x + sinusoids(moves.cumsum(1), settings.d_model).to(x.dtype)
        return F.dropout(getattr(self, f"{side}_norm")(x), settings.dropout, self.training)

    def run(
        self, stack: str, ids: Tensor, mask: Tensor | None, cache: Any = None, source: tuple | None = None
    ) -> Tensor:
        """Embed `ids`, run them through a stack, and return its last states. `mask` covers the cache's tokens too."""
        settings = self.settings
        causal = stack == "decoder"
        sentences, new = ids.shape
        total = new + (cache.get_seq_length() if cache is not None else 0)
        mask = (ids.new_ones(sentences, total) if mask is None else mask).bool()[:, None, None]
        keys = (mask.cumsum(3) - 1).clamp(min=0)  # places, as [sentences, 1, 1, keys]
        queries = keys[..., -new:].transpose(2, 3)
        allowed = mask & (keys <= queries) if causal else mask
        places = queries[:, 0, :, 0]
        x = self.embed(SIDES[stack], ids, places)
        bias = 0
        if settings.positions == "relative":
            bias = self.positions[SIDES[stack]](buckets(keys - queries, causal)[:, 0]).movedim(3, 1)
        lengths = None if causal else mask.sum(3, keepdim=True)
        masks = []  # to add to the scores: one for each window, which the layers take in turn
        for window in settings.window if isinstance(settings.window, list) else [settings.window]:
            seen = allowed & sparse_pattern(settings, window, queries, keys, lengths) if window else allowed
            masks.append(additive(seen, x.dtype) + bias)
        for number, layer in enumerate(getattr(self, stack)):
            x = layer(x, masks[number % len(masks)], places, cache, source)
        return getattr(self, f"{stack}_norm")(x)

    def project(self, x: Tensor, labels: Tensor | None) -> dict[str, Any]:
        """Return the `logits` of the last states and, if there are labels, their cross-entropy as `loss`."""
        settings = self.settings
        output = self.embeddings[self.matrix_of("output")]
        for transform in self.transform.values():
            activation = ACTIVATIONS["gelu" if settings.activation.endswith("glu") else settings.activation]
            x = transform.norm(activation(transform(x))) if transform.norm else transform(x).tanh()
        logits = F.linear(x * (settings.d_model**-0.5 if settings.scale_output else 1), output.weight, output.bias)
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())
        return {"logits": logits, "loss": loss}


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask to add to attention scores: zero where `allowed`, and very negative elsewhere."""
    return torch.where(allowed, 0, torch.finfo(dtype).min / 2).to(dtype)


class Encoder(nn.Module):
    """A model's encoder as a module of its own, for `generate`, which runs it once by itself."""

    def __init__(self, model: ManyheadsModel) -> None:
        super().__init__()
        self.run = model.run

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        return outputs.BaseModelOutput(last_hidden_state=self.run("encoder", input_ids, attention_mask))


class ManyheadsForSeq2SeqLM(ManyheadsModel, GenerationMixin):
    """An encoder and a decoder, which write a text for a text."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.encoder.main_input_name = self.main_input_name  # type: ignore[union-attr]  # `generate` asks for it

    def get_encoder(self, *_: Any, **__: Any) -> nn.Module:
        return Encoder(self)

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        """Return the decoder's input: the labels shifted right by one, after the start token."""
        shifted = labels.roll(1, 1).clamp(min=0)
        lasts = labels.gather(1, (labels >= 0).sum(1, keepdim=True) - 1)[:, 0]
        shifted[:, 0] = lasts if self.settings.start_token == "last" else self.config.decoder_start_token_id
        return shifted

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Any = None,
        labels: Any = None,
        use_cache: bool | None = None,
        **options: Any,
    ) -> Any:
        memory = self.run("encoder", input_ids, attention_mask) if encoder_outputs is None else encoder_outputs[0]
        ids = self.prepare_decoder_input_ids_from_labels(labels) if decoder_input_ids is None else decoder_input_ids
        cache = options.get(CACHE)
        if cache is None and use_cache:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        of_target = None if cache is None else cache.self_attention_cache
        of_source = None if cache is None else cache.cross_attention_cache
        mask = ids.new_ones(memory.shape[:2]) if attention_mask is None else attention_mask
        unseen = memory[:, :0] if of_source is not None and of_source.get_seq_length() else memory
        source = (unseen, additive(mask.bool()[:, None, None], memory.dtype), of_source)
        x = self.run("decoder", ids, decoder_attention_mask, of_target, source)
        return outputs.Seq2SeqLMOutput(**self.project(x, labels) | {CACHE: cache}, encoder_last_hidden_state=memory)


class ManyheadsForCausalLM(ManyheadsModel, GenerationMixin):
    """A decoder alone, which predicts each next token."""

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **options: Any,
    ) -> Any:
        cache = options.get(CACHE)
        if cache is None and use_cache:
            cache = DynamicCache()
        following = None if labels is None else F.pad(labels[:, 1:], (0, 1), value=-100)
        projected = self.project(self.run("decoder", input_ids, attention_mask, cache), following)
        return outputs.CausalLMOutputWithPast(**projected | {CACHE: cache})


class ManyheadsForTokenClassification(ManyheadsModel):
    """An encoder that gives the labels' logits for each token.

    With `pooling: mean`, a word's logits are the mean of its pieces'. With `first`, they are its first piece's.
    """

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Any = None, **_: Any) -> Any:
        return outputs.TokenClassifierOutput(**self.project(self.run("encoder", input_ids, attention_mask), labels))


class ManyheadsForQuestionAnswering(ManyheadsModel):
    """An encoder that gives each token a logit for starting the answer, and one for ending it."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        starts, ends = self.project(self.run("encoder", input_ids, attention_mask), None)["logits"].unbind(2)
        return outputs.QuestionAnsweringModelOutput(start_logits=starts, end_logits=ends)


class ManyheadsForMaskedLM(ManyheadsModel):
    """An encoder that gives the vocabulary's logits for each token, to fill in masks."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Any = None, **_: Any) -> Any:
        return outputs.MaskedLMOutput(**self.project(self.run("encoder", input_ids, attention_mask), labels))


class ManyheadsForSequenceClassification(ManyheadsModel):
    """An encoder that gives the labels' logits for a whole text, from its first token or the mean of all."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Any = None, **_: Any) -> Any:
        x = self.run("encoder", input_ids, attention_mask)
        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask)[..., None].to(x.dtype)
        pooled = x[:, 0] if self.settings.pooling == "first" else (x * mask).sum(1) / mask.sum(1)
        return outputs.SequenceClassifierOutput(**self.project(pooled, labels))
