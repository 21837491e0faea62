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
    model_type = "manyheads"


def new_norm(s: Any) -> nn.Module:
    return (nn.LayerNorm if s.norm_type == "layer" else nn.RMSNorm)(s.d_model, s.norm_eps)


def sinusoids(places: Tensor, size: int, layout: str = "paper") -> Tensor:
    features = torch.arange(size, device=places.device)
    features = features if layout == "paper" else torch.cat([features[::2], features[1::2]])
    first, span = (2, size - 2) if layout == "fairseq" else (0, size)
    angles = (places[..., None].double() + first) / 10000 ** ((features - features % 2).double() / span)
    return torch.where(features % 2 == 0, angles.sin(), angles.cos())


def rotated(x: Tensor, places: Tensor) -> Tensor:
    sin, cos = sinusoids(places, x.shape[-1])[:, None].to(x.dtype).unflatten(-1, (-1, 2)).unbind(-1)
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def buckets(ahead: Tensor, causal: bool) -> Tensor:
    """T5's 32, of distances up to 128."""
    near, distance = (16, (-ahead).clamp(min=0)) if causal else (8, ahead.abs())
    far = near + (distance.clamp(min=near).double() / near).log() / math.log(128 / near) * near + 1e-9
    return torch.where(distance < near, distance, far.long().clamp(max=2 * near - 1)) + 16 * (
        (ahead > 0) & (not causal)
    )


def hashed(x: Tensor) -> Tensor:
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)


def sparse_pattern(s: Any, window: int, queries: Tensor, keys: Tensor, lengths: Tensor | None) -> Tensor:
    """Which places see which. A decoder has no `lengths`."""
    allowed = ((queries - keys).abs() <= window) | (keys < s.global_tokens) | (queries < s.global_tokens)
    blocks = queries // s.block_size
    choices = blocks.clamp(min=1) if lengths is None else -(-lengths // s.block_size)
    for draw in range(s.random_blocks):
        allowed = allowed | (keys // s.block_size == hashed(hashed(blocks + 1) + draw) % choices)
    return allowed


class Attention(nn.Module):
    def __init__(self, s: Any) -> None:
        super().__init__()
        self.s, bias = s, s.attention_bias
        self.query, self.key = (nn.Linear(s.d_model, heads * s.d_k, bias) for heads in (s.heads, s.kv_heads))
        self.value, self.out = (
            nn.Linear(s.d_model, s.kv_heads * s.d_v, bias),
            nn.Linear(s.heads * s.d_v, s.d_model, bias),
        )
        self.query_norm, self.key_norm = (nn.RMSNorm(s.d_k, 1e-6) if s.qk_norm else nn.Identity() for _ in range(2))

    def forward(self, x: Tensor, seen: Tensor, mask: Tensor, places: Tensor | None, cache: Any, layer: int) -> Tensor:
        """`seen` gives the keys and values that the cache lacks. `mask` is added to the scores."""
        s = self.s
        queries = self.query_norm(self.query(x).unflatten(2, (s.heads, -1)).transpose(1, 2))
        keys, values = (
            each(seen).unflatten(2, (s.kv_heads, d)).transpose(1, 2)
            for each, d in ((self.key, s.d_k), (self.value, s.d_v))
        )
        keys = self.key_norm(keys)
        if s.positions == "rotary" and places is not None:
            queries, keys = rotated(queries, places), rotated(keys, places)
        if cache is not None:
            keys, values = cache.update(keys, values, layer)
        options = {"dropout_p": s.attention_dropout * self.training, "scale": None if s.scale_attention else 1.0}
        y = F.scaled_dot_product_attention(queries, keys, values, mask, **options, enable_gqa=s.kv_heads < s.heads)
        return self.out(y.transpose(1, 2).flatten(2))


class Dense(nn.Module):
    def __init__(self, s: Any, d_ff: int) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[s.activation]
        self.gate = nn.Linear(s.d_model, d_ff, s.bias) if s.activation.endswith("glu") else None
        self.up, self.down = nn.Linear(s.d_model, d_ff, s.bias), nn.Linear(d_ff, s.d_model, s.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x)) * self.up(x) if self.gate else self.activation(self.up(x)))


class Experts(nn.Module):
    def __init__(self, s: Any) -> None:
        super().__init__()
        self.s, self.router = s, nn.Linear(s.d_model, s.experts)
        self.experts = nn.ModuleList(Dense(s, s.d_ff) for _ in range(s.experts))
        self.shared = Dense(s, s.shared_experts * s.d_ff) if s.shared_experts else None

    def forward(self, x: Tensor) -> Tensor:
        rows, each = x.flatten(0, 1), self.s.experts_per_token
        gates, chosen = (
            F.linear(rows.float(), self.router.weight.float(), self.router.bias.float()).softmax(1).topk(each)
        )
        gates = self.s.expert_scale * (gates / gates.sum(1, keepdim=True) if each > 1 else gates).to(x.dtype)
        y = self.shared(rows) if self.shared else torch.zeros_like(rows)
        for number in chosen.unique().tolist():
            tokens, turns = (chosen == number).nonzero(as_tuple=True)
            y = y.index_add(0, tokens, self.experts[number](rows[tokens]) * gates[tokens, turns, None])
        return y.view_as(x)


class Layer(nn.Module):
    def __init__(self, s: Any, number: int, has_source: bool) -> None:
        super().__init__()
        self.s, self.number, self.self_attention = s, number, Attention(s)
        self.cross_attention = Attention(s) if has_source else None
        self.feed_forward = Experts(s) if s.experts and (number + 1) % s.expert_every == 0 else Dense(s, s.d_ff)
        self.norms = nn.ModuleDict({name: new_norm(s) for name, _ in list(self.named_children())})

    def forward(self, x: Tensor, mask: Tensor, places: Tensor, cache: Any, source: tuple | None) -> Tensor:
        x = self.add("self_attention", x, lambda x: self.self_attention(x, x, mask, places, cache, self.number))
        if source and (attend := self.cross_attention):
            memory, memory_mask, memory_cache = source
            x = self.add(
                "cross_attention", x, lambda x: attend(x, memory, memory_mask, None, memory_cache, self.number)
            )
        return self.add("feed_forward", x, self.feed_forward)

    def add(self, name: str, x: Tensor, sublayer: Any) -> Tensor:
        norm, is_first = self.norms[name], self.s.norm == "pre"
        x = x + F.dropout(sublayer(norm(x) if is_first else x), self.s.dropout, self.training)
        return x if is_first else norm(x)


class ManyheadsModel(PreTrainedModel):
    config_class = ManyheadsConfig
    embeddings: Any
    positions: Any
    transform: Any

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        s = self.s = SimpleNamespace(**config.settings | config.sizes)
        self.embeddings, self.positions, self.transform = (nn.ModuleDict() for _ in range(3))
        stacks = {stack: depth for stack in SIDES if (depth := getattr(s, f"{stack}_layers"))}
        for role in [*(SIDES[stack] for stack in stacks), "output"]:
            name = self.matrix_of(role)
            self.embeddings[name] = nn.Embedding(s.labels if name == "labels" else config.vocab_size, s.d_model)
        output = self.embeddings[self.matrix_of("output")]
        output.bias = nn.Parameter(torch.zeros(len(output.weight))) if s.output_bias else None
        for stack, depth in stacks.items():
            has_source = stack == "decoder" and "encoder" in stacks
            self.add_module(stack, nn.ModuleList(Layer(s, number, has_source) for number in range(depth)))
            self.add_module(f"{stack}_norm", new_norm(s) if s.norm == "pre" else nn.Identity())
            self.add_module(f"{SIDES[stack]}_norm", new_norm(s) if s.embedding_norm else nn.Identity())
            if shape := {"learned": (s.max_positions, s.d_model), "relative": (32, s.heads)}.get(s.positions):
                self.positions[SIDES[stack]] = nn.Embedding(*shape)
                table = self.positions[SIDES[stack]]
                table.token_types = nn.Parameter(torch.zeros(s.token_types, s.d_model)) if s.token_types else None
        if s.output_transform:
            self.transform[s.output_transform] = nn.Linear(s.d_model, s.d_model)
            self.transform[s.output_transform].norm = new_norm(s) if s.output_transform == "masked" else None
        self.post_init()

    def matrix_of(self, role: str) -> str:
        if self.s.labels and role != "source":
            return "labels"
        return (
            role if not self.s.tie_embeddings or (self.s.tie_embeddings == "inputs" and role == "output") else "shared"
        )

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings[self.matrix_of("source" if self.s.encoder_layers else "target")]

    def embed(self, side: str, ids: Tensor, places: Tensor) -> Tensor:
        s = self.s
        x = self.embeddings[self.matrix_of(side)](ids) * (s.d_model**0.5 if s.scale_embeddings else 1)
        if s.positions == "sinusoidal":
            x = x + sinusoids(places, s.d_model, s.sinusoids).to(x.dtype)
        elif s.positions == "learned":
            x = x + self.positions[side](places)
        if s.token_types:  # the second text of a pair follows an end token
            is_end = (ids == self.config.eos_token_id).long() * s.two_texts
            x = x + self.positions[side].token_types[(is_end.cumsum(1) - is_end).clamp(max=min(s.token_types, 2) - 1)]
        if s.word_positions:
            moves = torch.isin(ids, ids.new_tensor(self.config.word_marks[side])) & (places > 0)
            x = x + sinusoids(moves.cumsum(1), s.d_model).to(x.dtype)
        return F.dropout(getattr(self, f"{side}_norm")(x), s.dropout, self.training)

    def run(
        self, stack: str, ids: Tensor, mask: Tensor | None, cache: Any = None, source: tuple | None = None
    ) -> Tensor:
        """`mask` covers the cache's tokens too."""
        s, causal, (sentences, new) = self.s, stack == "decoder", ids.shape
        total = new + (cache.get_seq_length() if cache is not None else 0)
        mask = (ids.new_ones(sentences, total) if mask is None else mask).bool()[:, None, None]
        keys = (mask.cumsum(3) - 1).clamp(min=0)  # places, as [sentences, 1, 1, keys]
        queries = keys[..., -new:].transpose(2, 3)
        allowed = mask & (keys <= queries) if causal else mask
        x = self.embed(SIDES[stack], ids, places := queries[:, 0, :, 0])
        bias = 0
        if s.positions == "relative":
            bias = self.positions[SIDES[stack]](buckets(keys - queries, causal)[:, 0]).movedim(3, 1)
        lengths = None if causal else mask.sum(3, keepdim=True)
        scores = []  # for each window, which the layers take in turn
        for window in s.window if isinstance(s.window, list) else [s.window]:
            seen = allowed & sparse_pattern(s, window, queries, keys, lengths) if window else allowed
            scores.append(additive(seen, x.dtype) + bias)
        for number, layer in enumerate(getattr(self, stack)):
            x = layer(x, scores[number % len(scores)], places, cache, source)
        return getattr(self, f"{stack}_norm")(x)

    def project(self, x: Tensor, labels: Tensor | None) -> dict[str, Any]:
        s, output = self.s, self.embeddings[self.matrix_of("output")]
        for transform in self.transform.values():
            activation = ACTIVATIONS["gelu" if s.activation.endswith("glu") else s.activation]
            x = transform.norm(activation(transform(x))) if transform.norm else transform(x).tanh()
        logits = F.linear(x * (s.d_model**-0.5 if s.scale_output else 1), output.weight, output.bias)
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())
        return {"logits": logits, "loss": loss}


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(allowed, 0, torch.finfo(dtype).min / 2).to(dtype)


class Encoder(nn.Module):
    """For `generate`, which runs it once by itself."""

    def __init__(self, model: ManyheadsModel) -> None:
        super().__init__()
        self.run = model.run

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        return outputs.BaseModelOutput(last_hidden_state=self.run("encoder", input_ids, attention_mask))


class ManyheadsForSeq2SeqLM(ManyheadsModel, GenerationMixin):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.encoder.main_input_name = self.main_input_name  # type: ignore[union-attr]  # `generate` asks for it

    def get_encoder(self, *_: Any, **__: Any) -> nn.Module:
        return Encoder(self)

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        shifted = labels.roll(1, 1).clamp(min=0)
        lasts = labels.gather(1, (labels >= 0).sum(1, keepdim=True) - 1)[:, 0]
        shifted[:, 0] = lasts if self.s.start_token == "last" else self.config.decoder_start_token_id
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
        **given: Any,
    ) -> Any:
        memory = self.run("encoder", input_ids, attention_mask) if encoder_outputs is None else encoder_outputs[0]
        ids = self.prepare_decoder_input_ids_from_labels(labels) if decoder_input_ids is None else decoder_input_ids
        if (cache := given.get(CACHE)) is None and use_cache:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        own, of_source = (None, None) if cache is None else (cache.self_attention_cache, cache.cross_attention_cache)
        mask = ids.new_ones(memory.shape[:2]) if attention_mask is None else attention_mask
        unseen = memory[:, :0] if of_source is not None and of_source.get_seq_length() else memory
        source = (unseen, additive(mask.bool()[:, None, None], memory.dtype), of_source)
        x = self.run("decoder", ids, decoder_attention_mask, own, source)
        return outputs.Seq2SeqLMOutput(**self.project(x, labels) | {CACHE: cache}, encoder_last_hidden_state=memory)


class ManyheadsForCausalLM(ManyheadsModel, GenerationMixin):
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **given: Any,
    ) -> Any:
        if (cache := given.get(CACHE)) is None and use_cache:
            cache = DynamicCache()
        following = None if labels is None else F.pad(labels[:, 1:], (0, 1), value=-100)
        found = self.project(self.run("decoder", input_ids, attention_mask, cache), following)
        return outputs.CausalLMOutputWithPast(**found | {CACHE: cache})


class ManyheadsForTokenClassification(ManyheadsModel):
    """With `pooling: mean`, a word's logits are the mean of its pieces'. With `first`, they are its first piece's."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Any = None, **_: Any) -> Any:
        return outputs.TokenClassifierOutput(**self.project(self.run("encoder", input_ids, attention_mask), labels))


class ManyheadsForQuestionAnswering(ManyheadsModel):
    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        starts, ends = self.project(self.run("encoder", input_ids, attention_mask), None)["logits"].unbind(2)
        return outputs.QuestionAnsweringModelOutput(start_logits=starts, end_logits=ends)


class ManyheadsForMaskedLM(ManyheadsModel):
    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Any = None, **_: Any) -> Any:
        return outputs.MaskedLMOutput(**self.project(self.run("encoder", input_ids, attention_mask), labels))


class ManyheadsForSequenceClassification(ManyheadsModel):
    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Any = None, **_: Any) -> Any:
        x = self.run("encoder", input_ids, attention_mask)
        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask)[..., None].to(x.dtype)
        pooled = x[:, 0] if self.s.pooling == "first" else (x * mask).sum(1) / mask.sum(1)
        return outputs.SequenceClassifierOutput(**self.project(pooled, labels))
