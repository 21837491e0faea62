"""The code that an export to transformers carries, if no class there fits. It imports nothing of manyheads.

`to_transformers.py` copies these files into the export, where transformers loads them. Read `modeling_manyheads.py`
first, from `ManyheadsModel`.
"""
