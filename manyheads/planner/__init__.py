"""Estimates of memory and time for a layout, from the config alone.

Enter at `plan.py` for the command, or at `search.py` for `parallel: auto` and the check before a job is queued. Read
`workload.py` first: `memory.py`, `traffic.py` and `speed.py` estimate one layout from it. `candidates.py` lists the
layouts that are allowed, `ranking.py` orders those that fit, and `counts.py` looks at other counts of GPUs.
"""
