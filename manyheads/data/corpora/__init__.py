"""Readers of corpora as people have them. `corpus` is the way in."""
