"""The position encodings, one a file.

Read `base.py` first: it has their interface, `Positions`. `Transformer` builds the encodings that the config names for
each stack. The paper's is in `sinusoidal.py`.
"""
