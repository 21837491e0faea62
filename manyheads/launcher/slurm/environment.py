"""The environment for SLURM's commands. They rank its variables above a script's own #SBATCH lines."""

import os
import re
from collections.abc import Collection

# Of the variables that are SLURM's, these say how to reach the cluster. The others describe an enclosing job, as when
# `submit` is run from an interactive one, or change what a command prints and asks.
_OF_THE_CLUSTER = r"SLURM_(CONF|CLUSTERS$|JWT|MPI_TYPE|PMI|ROOT|HOME|DIR|PREFIX|UMASK|SACK)"
_NOT_OURS = r"(SLURM|SRUN|SQUEUE|SCANCEL|SCONTROL)_"
_BREAK_THE_CHAIN = r"SBATCH_(ARRAY_INX|WAIT$|ERROR|SIGNAL|NO_REQUEUE|GPUS|NTASKS)"

_SHORT = {"-A": "--account", "-C": "--constraint", "-c": "--cpus-per-task", "-p": "--partition", "-q": "--qos"}
_MEMORY = "MEM_PER_(NODE|CPU|GPU)"
_VARIABLES = {  # where they are not named as the option is
    **dict.fromkeys(["--mem", "--mem-per-cpu", "--mem-per-gpu"], _MEMORY),
    "--time": "TIMELIMIT",
    "--cpus-per-task": "CPUS_PER_(TASK|GPU)",
}


def environment(options: Collection[str]) -> dict[str, str]:
    """Return this process's environment, less what would mislead SLURM's commands or override these sbatch options.

    So `SBATCH_ACCOUNT` serves if none of the options is `--account`.
    """
    patterns = [f"(?!{_OF_THE_CLUSTER}){_NOT_OURS}", _BREAK_THE_CHAIN]
    for option in options:
        long_option = _SHORT.get(option, option)
        variable = _VARIABLES.get(long_option, long_option[2:].upper().replace("-", "_"))
        patterns.append(f"SBATCH_{variable}$")
    unwanted = re.compile("|".join(patterns))
    return {name: value for name, value in os.environ.items() if not unwanted.match(name)}
