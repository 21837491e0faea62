"""Starting work outside the calling process: as SLURM jobs, or in a fresh Python process.

`slurm/` queues runs on a cluster, follows them and cancels them; enter it at `slurm/submit.py`, and read that first.
`fresh_process.py` stands alone: its `in_fresh_process` is how the Python interface trains without changing the caller's
process.
"""
