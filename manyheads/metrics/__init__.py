"""Scores of answers against references, each with its signature."""
