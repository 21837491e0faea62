"""Importing models from transformers and PEFT, and exporting them to those and to CTranslate2.

The commands enter at `import_model` in `from_transformers.py` and at `export` in `export.py`. Read `export.py` first,
and then `families/base.py`, which says how a class of transformers corresponds to a model here. `weights.py` gives
tensors the shapes that other libraries expect, and `check.py` compares each export with its original. Names that begin
with `hf_` are for transformers' things.
"""
