"""The Transformer written from the paper's formulas: one sentence and one head at a time, with no shared code."""

import math

import torch

BOS = 2
EOS = 3


def t5_bucket(ahead, causal):
    """32 buckets, shared by two directions unless causal: half of each's exact, half in equal ratios up to 128."""
    near, distance = (16, max(-ahead, 0)) if causal else (8, abs(ahead))
    far = sum(distance**near >= near**near * (128 // near) ** step for step in range(1, near))
    return min(distance, near) + far + (16 if ahead > 0 and not causal else 0)


def logits(weights, config, source, target, seen=None, may_see=None):
    """For ids without special tokens: [len(target) + 1, vocabulary], the last row predicting the end.

    With no decoder, `target` is spans of the source, and each has a row. `seen` gets each attention's weights, by
    head. `may_see(length, causal)` is a mask for self-attention.
    """
    seen = {} if seen is None else seen
    d = config.d_model
    pre_norm = config.norm == "pre"
    d_k = config.d_k or d // config.heads
    d_v = config.d_v or d // config.heads

    def matrix(role):
        if config.labels and role != "source":
            return weights["embeddings.labels.weight"]
        return weights[f"embeddings.{'shared' if config.tie_embeddings else role}.weight"]

    def embed(ids, role):
        if config.positions in ("rotary", "relative"):
            encoding = 0
        elif config.positions == "learned":
            encoding = weights[f"positions.{role}.weight"][: len(ids)]
        else:
            waves = [
                [(math.cos if i % 2 else math.sin)(pos / 10000 ** ((i - i % 2) / d)) for i in range(d)]
                for pos in range(len(ids))
            ]
            encoding = torch.tensor(waves, dtype=matrix(role).dtype)
        return matrix(role)[ids] * math.sqrt(d) + encoding

    def rms(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"]

    def rotate(x):
        """RoFormer: feature pair i, as a complex number, turns by position x 10000^(-2i / d_k)."""
        angles = torch.tensor([[pos * 10000 ** (-i / d_k) for i in range(0, d_k, 2)] for pos in range(len(x))])
        return torch.view_as_real(torch.complex(x[:, ::2], x[:, 1::2]) * torch.exp(1j * angles)).flatten(1)

    def norm(x, name):
        if config.norm_type == "rms":
            return rms(x, name)
        centred = x - x.mean(-1, keepdim=True)
        scaled = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attention(x, name, memory=None, causal=False):
        heads = []
        groups = config.kv_heads or config.heads
        for head in range(config.heads):
            group, member = divmod(head, size := config.heads // groups)
            if memory is None:
                *queries, w_k, w_v = (
                    weights[f"{name}.qkv.weight"].chunk(groups)[group].split([d_k] * (size + 1) + [d_v])
                )
                w_q = queries[member]
            else:
                w_q = weights[f"{name}.q.weight"].chunk(config.heads)[head]
                w_k, w_v = weights[f"{name}.kv.weight"].chunk(groups)[group].split([d_k, d_v])
            context = x if memory is None else memory
            q = x @ w_q.T
            k = context @ w_k.T
            if config.qk_norm is True or (config.qk_norm == "self" and memory is None):
                q = rms(q, f"{name}.query_norm")
                k = rms(k, f"{name}.key_norm")
            if config.positions == "rotary" and memory is None:
                q = rotate(q)
                k = rotate(k)
            scores = q @ k.T / math.sqrt(d_k)
            if config.positions == "relative" and memory is None:
                buckets = [[t5_bucket(key - query, causal) for key in range(len(x))] for query in range(len(x))]
                scores = (
                    scores
                    + weights[f"positions.{'target' if causal else 'source'}.weight"][head][torch.tensor(buckets)]
                )
            if causal:
                scores = scores + torch.full_like(scores, -math.inf).triu(1)
            if may_see and memory is None:
                scores = scores.masked_fill(~may_see(len(x), causal), -math.inf)
            seen.setdefault(name, []).append(scores.softmax(-1))
            heads.append(scores.softmax(-1) @ (context @ w_v.T))
        return torch.cat(heads, -1) @ weights[f"{name}.out.weight"]

    def dense(x, name, expert=...):
        up, up_bias, down, down_bias = (
            weights[f"{name}.{matrix}.{kind}"][expert] for matrix in ("up", "down") for kind in ("weight", "bias")
        )
        h = x @ up.T + up_bias
        if config.activation == "swiglu":
            return (h[..., ::2].sigmoid() * h[..., ::2] * h[..., 1::2]) @ down + down_bias
        gate = {"relu": h > 0, "gelu": (1 + torch.erf(h / math.sqrt(2))) / 2, "swish": 1 / (1 + torch.exp(-h))}
        return (h * gate[config.activation]) @ down + down_bias

    def routed(token, name):
        """Switch weights its one expert by its probability. NLLB weights its two by their shares of their sum."""
        p = (weights[f"{name}.router.weight"] @ token + 128 * weights[f"{name}.router.bias"].detach()).softmax(0)
        chosen = sorted(range(config.experts), key=lambda expert: -p[expert].item())[: config.experts_per_token]
        return sum(p[n] * dense(token, name, n) for n in chosen) / (p[chosen].sum() if chosen[1:] else 1)

    def feed_forward(x, name):
        if f"{name}.router.weight" not in weights:
            return dense(x, name)
        shared = dense(x, f"{name}.shared") if config.shared_experts else 0
        return torch.stack([routed(token, name) for token in x]) + shared

    def add(x, layer, name, sublayer, **options):
        if pre_norm:
            return x + sublayer(norm(x, f"{layer}.norms.{name}"), f"{layer}.{name}", **options)
        return norm(x + sublayer(x, f"{layer}.{name}", **options), f"{layer}.norms.{name}")

    memory = embed([*source, EOS], "source") if config.encoder_layers else None
    for n in range(config.encoder_layers):
        memory = add(memory, f"encoder.{n}", "self_attention", attention)
        memory = add(memory, f"encoder.{n}", "feed_forward", feed_forward)
    memory = norm(memory, "encoder_norm") if pre_norm and config.encoder_layers else memory
    if not config.decoder_layers:
        return torch.stack([memory[start:stop].mean(0) for _, start, stop in target]) @ matrix("output").T
    x = embed([BOS, *target], "target")
    for n in range(config.decoder_layers):
        x = add(x, f"decoder.{n}", "self_attention", attention, causal=True)
        if config.encoder_layers:
            x = add(x, f"decoder.{n}", "cross_attention", attention, memory=memory)
        x = add(x, f"decoder.{n}", "feed_forward", feed_forward)
    return (norm(x, "decoder_norm") if pre_norm else x) @ matrix("output").T


def summed_loss(weights, config, pairs, smoothing, z_loss=0, may_see=None):
    total = 0
    for source, target in pairs:
        z = logits(weights, config, source, target, may_see=may_see)
        labels = [*target, EOS] if config.decoder_layers else [label for label, *_ in target]
        log_probs = z.log_softmax(-1)
        total = total + z_loss * z.logsumexp(-1).square().sum()
        wanted = torch.full_like(log_probs, smoothing / log_probs.shape[1])
        wanted[range(len(labels)), labels] += 1 - smoothing
        total = total - (wanted * log_probs).sum()
    return total
