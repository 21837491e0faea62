"""Constituency parsing, as translation into a tree's symbols.

Read `task.py` first, for the task `Parsing`. It predicts by `parse` in `search.py`, which writes only well-formed
trees.
"""
