"""The feed-forward sublayers, which treat each token by itself.

Read `base.py` first: it has their interface, `FeedForward`. `dense.py` has the paper's, and `experts.py` a mixture of
experts. Each `Layer` builds the one that its spec names.
"""
