"""The position encodings, one a file. `base.py` has their interface."""
