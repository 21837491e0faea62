"""The grid of ranks, tensor-split layers and the DeepSpeed engine."""
