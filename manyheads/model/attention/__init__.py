"""Attention layers, and the backends that compute them over packed tokens.

Read `multi_head.py` first: it has the paper's attention, behind the interface of `base.py`. A module projects its
queries, keys and values and hands them to a backend, which knows which keys each query sees. `AttentionBuilder` in
`sdpa.py` chooses a batch's backends, and in decoding they come from `cache.py`. `linformer.py`, `performer.py` and
`reformer.py` are approximations whose cost is linear in length.
"""
