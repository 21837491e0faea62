"""Estimates of memory and time for a layout, from the config alone.

Enter at `plan.py` for the command, or at `search.py` for `parallel: auto` and the check before a job is queued. Read
`workload.py`, `hardware.py` and `candidate.py` first: `memory.py`, `traffic.py` and `speed.py` estimate one layout from
them. `allowed.py` lists the layouts that may be tried, `ranking.py` orders those that fit, and `counts.py` looks at
other counts of GPUs.
"""
