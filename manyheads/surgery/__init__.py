"""Changing the shape of a trained model, and writing the result as a new model folder.

`prune` in `pruning.py` removes layers, heads and feed-forward units, by the measures of `importance.py`. `extend` and
`trim` in `vocabulary.py` add and remove tokens. `merging.py` takes the mean of several models, and `adaptation.py`
makes an encoder-decoder of a decoder. Read `pruning.py` first.
"""
