"""Readers of corpora as people have them. `rows` is the way in."""
