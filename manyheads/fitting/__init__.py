"""Defaults that follow the corpus and the time, for a config that gives little but its data and `train.minutes`.

Enter at `fitter.py`. Read `rules.py` first: it turns a corpus's size, from `corpus_size.py`, and a machine's speed,
from `machine.py`, into settings.
"""
