"""Runs as chains of SLURM jobs, each of which waits for the one before: translate, prepare, train and evaluate.

Enter at `submit.py`, and read it first. `sweep.py` turns the command's arguments into runs, `cluster.py` reads the
cluster file, and `scripts.py` writes the batch scripts. `chain.py` records, queues and cancels the jobs, and
`status.py` reports on them. After a fault, the training script asks `recovery.py` what to do, which reads `verdict.py`
and `refit.py`. `one_command.py` queues a single command. All reach SLURM through `commands.py`, with the
variables that `environment.py` lets through.
"""
