"""From shards to the micro-batches of each step."""
