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

# Runs a command of manyheads on this many ranks of each of the job's nodes.
# shellcheck disable=SC2317 # a job of one node does not call it
on_all_nodes() {
    local nodes first_node
    mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
    first_node=$(scontrol show node "${nodes[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    port=$((${port:-$((15000 + SLURM_JOB_ID * 16 % 15000))} + 1))
    "${srun[@]}" --kill-on-bad-exit=1 bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' - \
        "${python[@]}" -m torch.distributed.run --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$1" \
        --master-addr="$first_node" --master-port="$port" -m manyheads "${@:2}"
}

set -e
trap 'echo "error: a set-up line failed: ${BASH_COMMAND%%[ =]*} ..."' ERR # the rest of it may be a secret
@@{setup}
trap 'echo "error: this exited with code $?: $BASH_COMMAND"' ERR

@@{commands}
