"""Text as people write it, on its way through a model that knows only plain sentences."""
