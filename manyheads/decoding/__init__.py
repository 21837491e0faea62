"""Beam search and sampling, with one model or an ensemble.

`restore.load_for_inference` loads a model, and an `Ensemble` of one or more translates and scores lines of text: read
`ensemble.py` first. `search.py` hands one batch to `beam.py` or `sampling.py`. They know a model only as a `Stepper`,
which `constraints.py` wraps to force or forbid tokens. `prompts.py` continues prompts with a decoder alone.
"""
