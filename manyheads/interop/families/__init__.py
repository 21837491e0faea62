"""The kinds of model in transformers that can be imported and exported, one file each.

Read `base.py` first, for the interface `Family`, and then a short family such as `gpt2.py`. `families()` in `base.py`
returns them.
"""
