"""A stored model over many lines and ranks."""
