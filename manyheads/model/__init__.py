"""The Transformer, its loss and its costs."""
