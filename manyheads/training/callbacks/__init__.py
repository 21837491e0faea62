"""Callbacks: what watches a run, or changes its weights between steps. All that decides its course is in the loop.

Read `base.py` first: a callback subclasses its `Callback`, and the loop builds those of `train.callbacks` and then the
built-in ones. The other files hold one built-in callback each.
"""
