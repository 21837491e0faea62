"""The command line, its stages, and starting ranks here or under SLURM."""
