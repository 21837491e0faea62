"""Beam search, translation and scores."""
