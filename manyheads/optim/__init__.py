"""Optimizers and learning-rate schedules.

Training enters at `update_rule.UpdateRule`, which builds the chosen optimizer and says how each parameter is updated,
and at `schedule.learning_rate`. Read `base.py` first, for the interface, and then `adamw.py`. Each optimizer has a file
of its own, and `width.py` scales the rates with the model's width.
"""
