"""Scores of answers against references, each with its signature.

Read `base.py` first: `Metric` is the interface, and `measure` scores answers by a task's metrics and any that the
config adds. `contest.py` holds several systems' translations, which `significance.py` tests and `analysis.py` breaks
down. Each other file has one family of metrics.
"""
