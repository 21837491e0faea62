"""What the commands do: a run's stages in order, from checking its config to scoring its model.

Enter by `run` in `whole_run.py` for all the stages, and read that file first. `stages.py` has the checks, the preparing
of data and the start of training, and `evaluation.py` the test sets. `verify.py` compares a layout with one process,
and `scoring.py` scores files of answers.
"""
