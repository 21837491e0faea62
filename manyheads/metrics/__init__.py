"""Scores of answers against references, each with its signature.

Read `base.py` first: `Metric` is the interface, and `measure` scores answers by a task's metrics and any that the
config adds. Each other file has one family of metrics, except `significance.py`, which compares systems.
"""
