"""Checkpoints, model folders and run folders on disk: their formats, which are kept, and their averaging.

Enter by `ModelFolder.find` to read a model, `RunFolder` for a run's files, `load_run_config` for the config that a
command runs with, and `average` for a run's final model. Read `run_folder.py` first, and then `tensors.py`. The saving
itself, by all ranks together, is in `training/checkpoints.py`. Only `starting_weights.py` brings in torch as it is
imported.
"""
