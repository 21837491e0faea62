"""Kinds of model in transformers, one file each."""
