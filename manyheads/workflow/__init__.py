"""A run's stages, in order."""
