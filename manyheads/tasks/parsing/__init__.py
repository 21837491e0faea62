"""Constituency parsing, as translation into a tree's symbols."""
