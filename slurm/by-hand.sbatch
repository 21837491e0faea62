#!/bin/bash
#SBATCH --job-name=manyheads
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#
# A whole run in one job, for those who prefer sbatch to `manyheads submit`. With manyheads's environment active:
#
#   manyheads prepare CONFIG
#   sbatch --nodes=2 --gres=gpu:8 --cpus-per-task=64 by-hand.sbatch CONFIG [key=value ...]
#
# It saves and requeues before the time limit. It does not retry after a crash: submit it again to go on.

export MANYHEADS_ATTEMPT=$PWD/.manyheads-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0} # on a shared file system
mkdir "$MANYHEADS_ATTEMPT" || exit
trap 'rm -r "$MANYHEADS_ATTEMPT"' EXIT
trap 'touch "$MANYHEADS_ATTEMPT/stop"' USR1
trap : TERM

# srun refuses two kinds of memory request, and one may be inherited from the job that submitted this one.
unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE "${!SLURM_CPU_BIND@}"
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300 # seconds to save in, once torchrun is told to end

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')

# shellcheck disable=SC2016 # SLURM_NODEID must be expanded on each node
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
    --master-addr="$address" --master-port=$((15000 + SLURM_JOB_ID % 15000)) \
    -m manyheads run "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

if [[ -e $MANYHEADS_ATTEMPT/stop && -e $MANYHEADS_ATTEMPT/stopped ]]; then
    scontrol requeue "$SLURM_JOB_ID"
    exit 1
fi
exit "$status"
