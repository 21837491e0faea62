"""The Transformer, its loss and its costs.

Read `transformer.py` first: `Transformer` runs a `Batch` (`batch.py`) through the layers of `layers.py`, whose parts
are in `attention/`, `feed_forward/` and `positions/`, to a loss from `losses/`. Tokens are packed end to end, so most
tensors are [tokens, d_model]. `inference.py` runs a model without gradients, and `description.py` tells a model's size
and work without giving it memory.
"""
