"""The training loop, its schedule, validation and logs."""
