"""Reads corpora as people have them, in any supported format, as rows of text.

Enter at `corpus.Corpus`, which stands for one corpus of the config, and read `corpus.py` first. `inputs.py` finds and
opens files, `rows.py` picks the reader for a file's format, and `columns.py` says which column is which. Most other
files are the readers of one kind of format.
"""
