"""The Transformer written from the paper's formulas: one sentence and one head at a time, with no shared code."""

import math

import torch

BOS, EOS = 2, 3


def logits(weights, config, source, target):
    """For ids without special tokens: [len(target) + 1, vocabulary], the last row predicting the end."""
    d, pre_norm = config.d_model, config.norm == "pre"
    d_k, d_v = config.d_k or d // config.heads, config.d_v or d // config.heads

    def matrix(role):
        return weights[f"embeddings.{'shared' if config.tie_embeddings else role}.weight"]

    def embed(ids, role):
        if config.positions == "learned":
            encoding = weights[f"positions.{role}.weight"][: len(ids)]
        else:
            waves = [
                [(math.cos if i % 2 else math.sin)(pos / 10000 ** ((i - i % 2) / d)) for i in range(d)]
                for pos in range(len(ids))
            ]
            encoding = torch.tensor(waves, dtype=matrix(role).dtype)
        return matrix(role)[ids] * math.sqrt(d) + encoding

    def norm(x, name):
        centred = x - x.mean(-1, keepdim=True)
        scaled = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attention(x, name, memory=None, causal=False):
        heads = []
        for head in range(config.heads):
            if memory is None:
                w_q, w_k, w_v = weights[f"{name}.qkv.weight"].chunk(config.heads)[head].split([d_k, d_k, d_v])
            else:
                w_q = weights[f"{name}.q.weight"].chunk(config.heads)[head]
                w_k, w_v = weights[f"{name}.kv.weight"].chunk(config.heads)[head].split([d_k, d_v])
            context = x if memory is None else memory
            scores = (x @ w_q.T) @ (context @ w_k.T).T / math.sqrt(d_k)
            if causal:
                scores = scores + torch.full_like(scores, -math.inf).triu(1)
            heads.append(scores.softmax(-1) @ (context @ w_v.T))
        return torch.cat(heads, -1) @ weights[f"{name}.out.weight"]

    def feed_forward(x, name):
        h = x @ weights[f"{name}.up.weight"].T + weights[f"{name}.up.bias"]
        gate = {"relu": h > 0, "gelu": (1 + torch.erf(h / math.sqrt(2))) / 2, "swish": 1 / (1 + torch.exp(-h))}
        return (h * gate[config.activation]) @ weights[f"{name}.down.weight"] + weights[f"{name}.down.bias"]

    def add(x, layer, name, sublayer, **options):
        if pre_norm:
            return x + sublayer(norm(x, f"{layer}.norms.{name}"), f"{layer}.{name}", **options)
        return norm(x + sublayer(x, f"{layer}.{name}", **options), f"{layer}.norms.{name}")

    memory = embed([*source, EOS], "source")
    for n in range(config.encoder_layers):
        memory = add(memory, f"encoder.{n}", "self_attention", attention)
        memory = add(memory, f"encoder.{n}", "feed_forward", feed_forward)
    memory = norm(memory, "encoder_norm") if pre_norm else memory
    x = embed([BOS, *target], "target")
    for n in range(config.decoder_layers):
        x = add(x, f"decoder.{n}", "self_attention", attention, causal=True)
        x = add(x, f"decoder.{n}", "cross_attention", attention, memory=memory)
        x = add(x, f"decoder.{n}", "feed_forward", feed_forward)
    return (norm(x, "decoder_norm") if pre_norm else x) @ matrix("output").T


def summed_loss(weights, config, pairs, smoothing):
    total = 0
    for source, target in pairs:
        log_probs = logits(weights, config, source, target).log_softmax(-1)
        wanted = torch.full_like(log_probs, smoothing / log_probs.shape[1])
        wanted[range(len(target) + 1), [*target, EOS]] += 1 - smoothing
        total = total - (wanted * log_probs).sum()
    return total
