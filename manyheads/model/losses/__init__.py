"""The training losses.

Read `base.py` first. A `Loss` is called with the `Output` of each micro-batch, and returns its sum; `CrossEntropy` is
the paper's. `fused.py` computes it without ever holding all the logits. `r_drop.py` and `span.py` have a further loss
each.
"""
