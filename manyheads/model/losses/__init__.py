"""The training losses.

Read `base.py` first. A `Loss` is called with the `Output` of each micro-batch, and returns its sum; `CrossEntropy` is
the paper's. `fused.py` computes it without ever holding all the logits. `r_drop.py`, `span.py` and
`preferences.py` have further losses, and `log_probabilities.py` is what those over whole sequences are made of.
"""
