"""Beam search and sampling, with one model or an ensemble."""
