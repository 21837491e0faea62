"""Turns text files into shards of tokenised examples, and shards into the batches of training.

`corpora` reads the user's files, `tokenizers` turns text into ids, `prepare` makes a data folder of both, and `loader`
cuts that folder's examples into steps. Enter at `prepare.data_folder.prepare` and `loader.stream.training_steps`. Read
`examples.py` first, and then `task_data.py`, which is what a task adds. Only shard input and output imports torch.
"""
