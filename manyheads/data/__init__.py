"""From text files to shards, and from shards to batches. Only shard input and output imports torch."""
