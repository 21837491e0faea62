"""Turns a data folder's shards into the micro-batches of each step.

`order.py`, the file to read first, puts the examples in an endless, seeded order. `stream.training_steps`, the way in,
cuts that order into steps and shares each among the data ranks. With many ranks, `reader_rotation.py` has them take
turns to read.
"""
