"""Using a stored model to translate, score, generate or predict, from Python or from a command.

Python enters at `Translator` and `Predictor` in `translator.py`, which is the file to read first. The commands enter at
`Streaming` in `streaming.py`. It reads input in chunks (`chunks.py`), starts the ranks (`layout.py`), shares each chunk
among the copies of the model (`sharing.py`), and writes lines in a way that can be resumed (`output.py`).
"""
