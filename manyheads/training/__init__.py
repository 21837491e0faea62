"""Training on one rank of a job: the loop, and its validation, checkpoints and logs.

Enter by `train` in `start.py`, which every rank runs, and read `loop.py` first. `policy.py` decides when the loop logs,
validates, saves and stops, and `trainer.py` holds the rank's part of the model and takes one step. `callbacks/` has
what watches a run, and `routes/` tries a GPU's fast routes before step 1. Against faults, `snapshots.py` and
`rescue.py` keep the state on the nodes, and `hardware_checks.py` catches a device that lies.
"""
