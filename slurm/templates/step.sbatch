#!/bin/bash
@@{directives}
#
# @@{purpose}. Written by `manyheads submit`; it can be edited and given to sbatch by hand.
# shellcheck disable=SC1090,SC1091,SC2016 # set-up lines source the site's files; a quoted $ is text

runs=(
@@{runs}
)
run=${runs[${SLURM_ARRAY_TASK_ID:-0}]}
srun=(@@{srun})
python=(@@{python})

# srun refuses two kinds of memory request, and one may be inherited from the job that submitted this one.
unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE "${!SLURM_CPU_BIND@}"

set -e
trap 'echo "error: this exited with code $?: $BASH_COMMAND"' ERR
@@{setup}

@@{commands}
