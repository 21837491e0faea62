"""The Triton kernels of `tiles.py`. A program takes one head of a tile of tokens, whichever sentences they are in.

The keys that a query sees are one run of the packed keys, and likewise the queries that see a key. So a tile's work
lies between its first token's run and its last token's. Every sum has one order, so results repeat bit for bit.

Inputs are [tokens, heads, size], with the strides of the first two axes given. Outputs are contiguous.
"""

import triton
import triton.language as tl

# Triton would build a kernel anew for a count that is 1 or a multiple of 16.
_COUNTS = ["sentences", "query_count", "key_count", "back", "ahead"]


@triton.jit
def _runs(
    tokens: tl.tensor,
    own_starts: tl.tensor,
    other_starts: tl.tensor,
    sentences: tl.tensor,
    back: tl.tensor,
    ahead: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return where each token's run among the other side's tokens starts and stops."""
    sentence = tl.zeros_like(tokens)
    beyond = sentence + sentences
    candidates = sentences
    while candidates > 1:  # a binary search for the last sentence that starts at or before the token
        middle = (sentence + beyond) // 2
        has_started = tl.load(own_starts + middle) <= tokens
        sentence = tl.where(has_started, middle, sentence)
        beyond = tl.where(has_started, beyond, middle)
        candidates = (candidates + 1) // 2
    start = tl.load(other_starts + sentence)
    stop = tl.load(other_starts + sentence + 1)
    opposite = start + tokens - tl.load(own_starts + sentence)
    return tl.maximum(start, opposite - back), tl.minimum(stop, opposite + ahead + 1)


@triton.jit
def _read(
    head: tl.tensor, tokens: tl.tensor, count: tl.tensor, stride: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Load [tokens, WIDTH] of one head, with zeros past the last token and the last feature."""
    features = tl.arange(0, WIDTH)[None, :]
    is_inside = (tokens[:, None] < count) & (features < SIZE)
    return tl.load(head + tokens[:, None].to(tl.int64) * stride + features, mask=is_inside, other=0.0)


@triton.jit
def _write(
    head: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Store [tokens, WIDTH] of one head, but nothing past the last token or the last feature."""
    features = tl.arange(0, WIDTH)[None, :]
    is_inside = (tokens[:, None] < count) & (features < SIZE)
    tl.store(head + tokens[:, None].to(tl.int64) * stride + features, values.to(head.dtype.element_ty), mask=is_inside)


@triton.jit(do_not_specialize=_COUNTS)
def forward(
    q: tl.tensor, q_token: tl.tensor, q_head: tl.tensor,
    k: tl.tensor, k_token: tl.tensor, k_head: tl.tensor,
    v: tl.tensor, v_token: tl.tensor, v_head: tl.tensor,
    q_starts: tl.tensor, k_starts: tl.tensor, sentences: tl.tensor, query_count: tl.tensor, key_count: tl.tensor,
    back: tl.tensor, ahead: tl.tensor, scale: tl.tensor,
    output: tl.tensor, normalisers: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of queries' outputs, and the logarithms of their softmaxes' denominators, [heads, queries]."""
    head = tl.program_id(1)
    asking = tl.program_id(0) * TILE + tl.arange(0, TILE)
    starts, stops = _runs(tl.minimum(asking, query_count - 1), q_starts, k_starts, sentences, back, ahead)
    queries = _read(q + head * q_head, asking, query_count, q_token, SIZE, WIDTH)
    peaks = tl.full([TILE], -1e30, tl.float32)  # finite, since a query may see none of the first keys
    totals = tl.zeros([TILE], tl.float32)
    sums = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(tl.min(starts), tl.max(stops), STEP):
        seen = first + tl.arange(0, STEP)
        keys = _read(k + head * k_head, seen, key_count, k_token, SIZE, WIDTH)
        values = _read(v + head * v_head, seen, key_count, v_token, SIZE, WIDTH)
        is_seen = (seen[None, :] >= starts[:, None]) & (seen[None, :] < stops[:, None])
        scores = tl.where(is_seen, tl.dot(queries, tl.trans(keys)) * scale, float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        fading = tl.exp(peaks - new_peaks)
        weights = tl.exp(scores - new_peaks[:, None])
        totals = totals * fading + tl.sum(weights, 1)
        sums = sums * fading[:, None] + tl.dot(weights.to(values.dtype), values)
        peaks = new_peaks
    _write(output + head * SIZE, sums / totals[:, None], asking, query_count, HEADS * SIZE, SIZE, WIDTH)
    tl.store(normalisers + head * query_count + asking, peaks + tl.log(totals), mask=asking < query_count)


@triton.jit(do_not_specialize=_COUNTS)
def backward_of_queries(
    q: tl.tensor, q_token: tl.tensor, q_head: tl.tensor,
    k: tl.tensor, k_token: tl.tensor, k_head: tl.tensor,
    v: tl.tensor, v_token: tl.tensor, v_head: tl.tensor,
    q_starts: tl.tensor, k_starts: tl.tensor, sentences: tl.tensor, query_count: tl.tensor, key_count: tl.tensor,
    back: tl.tensor, ahead: tl.tensor, scale: tl.tensor,
    output: tl.tensor, normalisers: tl.tensor, grad: tl.tensor, means: tl.tensor, grad_q: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of queries' gradients, and for `backward_of_keys` the weighted means of their weights' gradients."""
    head = tl.program_id(1)
    asking = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = tl.minimum(asking, query_count - 1)
    starts, stops = _runs(inside, q_starts, k_starts, sentences, back, ahead)
    queries = _read(q + head * q_head, asking, query_count, q_token, SIZE, WIDTH)
    grad_outputs = _read(grad + head * SIZE, asking, query_count, HEADS * SIZE, SIZE, WIDTH)
    outputs = _read(output + head * SIZE, asking, query_count, HEADS * SIZE, SIZE, WIDTH)
    mean = tl.sum(grad_outputs.to(tl.float32) * outputs.to(tl.float32), 1)
    normaliser = tl.load(normalisers + head * query_count + inside)
    sums = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(tl.min(starts), tl.max(stops), STEP):
        seen = first + tl.arange(0, STEP)
        keys = _read(k + head * k_head, seen, key_count, k_token, SIZE, WIDTH)
        values = _read(v + head * v_head, seen, key_count, v_token, SIZE, WIDTH)
        is_seen = (seen[None, :] >= starts[:, None]) & (seen[None, :] < stops[:, None])
        scores = tl.where(is_seen, tl.dot(queries, tl.trans(keys)) * scale, float("-inf"))
        grad_scores = tl.exp(scores - normaliser[:, None]) * (tl.dot(grad_outputs, tl.trans(values)) - mean[:, None])
        sums += tl.dot(grad_scores.to(keys.dtype), keys)
    _write(grad_q + head * SIZE, sums * scale, asking, query_count, HEADS * SIZE, SIZE, WIDTH)
    tl.store(means + head * query_count + asking, mean, mask=asking < query_count)


@triton.jit(do_not_specialize=_COUNTS)
def backward_of_keys(
    q: tl.tensor, q_token: tl.tensor, q_head: tl.tensor,
    k: tl.tensor, k_token: tl.tensor, k_head: tl.tensor,
    v: tl.tensor, v_token: tl.tensor, v_head: tl.tensor,
    q_starts: tl.tensor, k_starts: tl.tensor, sentences: tl.tensor, query_count: tl.tensor, key_count: tl.tensor,
    back: tl.tensor, ahead: tl.tensor, scale: tl.tensor,
    normalisers: tl.tensor, grad: tl.tensor, means: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of a tile of keys and of their values. Scores are [keys, queries] here."""
    head = tl.program_id(1)
    seen = tl.program_id(0) * TILE + tl.arange(0, TILE)
    # A key is seen from as far behind it as a query sees ahead.
    starts, stops = _runs(tl.minimum(seen, key_count - 1), k_starts, q_starts, sentences, ahead, back)
    keys = _read(k + head * k_head, seen, key_count, k_token, SIZE, WIDTH)
    values = _read(v + head * v_head, seen, key_count, v_token, SIZE, WIDTH)
    key_sums = tl.zeros([TILE, WIDTH], tl.float32)
    value_sums = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(tl.min(starts), tl.max(stops), STEP):
        asking = first + tl.arange(0, STEP)
        queries = _read(q + head * q_head, asking, query_count, q_token, SIZE, WIDTH)
        grad_outputs = _read(grad + head * SIZE, asking, query_count, HEADS * SIZE, SIZE, WIDTH)
        places = head * query_count + tl.minimum(asking, query_count - 1)
        sees = (asking[None, :] >= starts[:, None]) & (asking[None, :] < stops[:, None])
        scores = tl.where(sees, tl.dot(keys, tl.trans(queries)) * scale, float("-inf"))
        weights = tl.exp(scores - tl.load(normalisers + places)[None, :])
        grad_scores = weights * (tl.dot(values, tl.trans(grad_outputs)) - tl.load(means + places)[None, :])
        value_sums += tl.dot(weights.to(grad_outputs.dtype), grad_outputs)
        key_sums += tl.dot(grad_scores.to(queries.dtype), queries)
    _write(grad_k + head * SIZE, key_sums * scale, seen, key_count, HEADS * SIZE, SIZE, WIDTH)
    _write(grad_v + head * SIZE, value_sums, seen, key_count, HEADS * SIZE, SIZE, WIDTH)
