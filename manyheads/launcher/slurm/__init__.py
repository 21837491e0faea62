"""Runs as chains of SLURM jobs."""
