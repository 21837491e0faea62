"""Checkpoints and model folders on disk, and averaging. Nothing here imports torch."""
