"""The code that an export to transformers carries, if no class there fits. It imports nothing of manyheads."""
