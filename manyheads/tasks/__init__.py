"""The tasks that a model can be trained for: how each encodes its rows, predicts, and is scored.

Read `base.py` first, for the interface `Task`, and then a short task such as `classification.py`. `trained.py` loads
stored models with their task. Each task has one file or folder. Nothing outside that knows its name, but for the table
in `config/seams.py`.
"""
