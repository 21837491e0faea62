"""Starting ranks on this machine, or joining those that torchrun started.

Enter at `job.py`, and read it first: `current_job()` gives the job whose `on_ranks` runs a function on every rank.
`local_ranks.py` starts and watches the processes, and `rank.py` is what happens inside each. `layout.py` chooses and
checks the split of the ranks, `preflight.py` checks a cluster's nodes, `machine.py` tunes a process to its machine, and
`logs.py` routes messages.
"""
