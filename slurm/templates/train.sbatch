#!/bin/bash
@@{directives}
#
# Trains, and requeues itself until training is done: only then does it exit 0.
# Written by `manyheads submit`; it can be edited and given to sbatch by hand.
# shellcheck disable=SC1090,SC1091,SC2016 # set-up lines source the site's files; a quoted $ is text

runs=(
@@{runs}
)
run=${runs[${SLURM_ARRAY_TASK_ID:-0}]}
srun=(@@{srun})
python=(@@{python})
ranks_per_node=@@{ranks_per_node}
interface=@@{interface}
meet_seconds=@@{meet_seconds}
max_retries=@@{max_retries} # after crashes and hangs, in all
max_stalls=@@{max_stalls} # attempts in a row that save no new checkpoint
export MANYHEADS_GPUS_PER_NODE=@@{gpus_per_node} MANYHEADS_MIN_BANDWIDTH=@@{min_bandwidth}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=@@{save_seconds}

# srun refuses two kinds of memory request, and one may be inherited from the job that submitted this one.
unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE "${!SLURM_CPU_BIND@}"

# Requeueing an array's own id would restart every task.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
number=${SLURM_RESTART_COUNT:-0}
echo "=== attempt $((number + 1)) of job $job on $SLURM_JOB_NODELIST, $(date)"

# This script and the ranks talk through files here: it writes `stop`; they write `done`, `stopped` or `refused`.
attempts=$run/slurm/attempts/$job
attempt=$attempts/$number
export MANYHEADS_ATTEMPT=$attempt
trap 'touch "$attempt/stop"' USR1                      # the time limit is near
trap 'touch "$attempt/cancelled" "$attempt/stop"' USR2 # manyheads cancel
trap : TERM                                            # the ranks get it too: stay while they save

fail() {
    echo "error: $*"
    exit 1
}

requeue() {
    # A job that SLURM is ending was cancelled, or is being requeued by SLURM itself; unless its time ran out.
    case $(squeue --noheader --states=all --jobs="$job" --format="%T %r") in
    RUNNING* | *TimeLimit*)
        echo "Requeueing: $*"
        scontrol requeue "$job" || fail "SLURM refused to requeue job $job: submit again to go on"
        ;;
    *) echo "SLURM ended this attempt" ;;
    esac
    exit 1
}

# Runs on each node. It goes there as text, so that it can report a node that does not see the run folder.
# shellcheck disable=SC2317 # srun calls it
start_node() {
    local node=$SLURMD_NODENAME deadline=$((SECONDS + meet_seconds))
    # A task's exit makes srun end the step, and an exit at once can lose its message and the other nodes' start.
    trap 'sleep 5' EXIT
    touch "$attempt/started-$node" || fail "node $node cannot write to $run: it must be on a shared file system"
    if [[ $interface ]] && ! grep -q "^ *$interface:" /proc/net/dev; then
        fail "node $node has no network interface $interface"
    fi
    if ((SLURM_NODEID > 0)); then
        case $(getent ahosts "$first_node") in
        127.* | ::1*) fail "on node $node, the first node's address $first_node is a loopback address" ;;
        esac
        until timeout 5 bash -c ': >"/dev/tcp/$0/$1"' "$first_node" "$port" 2>/dev/null; do
            ((SECONDS < deadline)) || fail "node $node cannot reach port $port of $first_node in $meet_seconds s"
            sleep 0.5
        done
    fi
    # On the node's own disk: ranks that compile into one shared folder wait for its locks, and read half-written files.
    local cache=${SLURM_TMPDIR:-/tmp}/manyheads-$UID
    export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton} TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$cache/inductor}
    exec "${python[@]}" -m torch.distributed.run \
        --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" --nproc-per-node="$ranks_per_node" \
        --master-addr="$first_node" --master-port="$port" --rdzv-conf="timeout=$((meet_seconds + 30))" \
        -m manyheads train "$run/config.yaml"
}

mkdir -p "$attempt" || fail "node $SLURMD_NODENAME cannot write to $run"
find "$run/checkpoints" -maxdepth 1 -name 'step-*[0-9]' 2>/dev/null | sort | tail -n 1 >"$attempt/began-at"
if ((number >= max_stalls)) && cmp -s "$attempt/began-at" "$attempts/$((number - max_stalls))/began-at"; then
    echo "Giving up: $max_stalls attempts in a row saved no new checkpoint (max_stalls)"
    exit 1
fi

set -e
trap 'echo "error: a set-up line failed: ${BASH_COMMAND%%[ =]*} ..."' ERR # the rest of it may be a secret
@@{setup}
trap - ERR
set +e

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
first_node=$(scontrol show node "${nodes[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
[[ $first_node ]] || fail "SLURM gave no address for node ${nodes[0]}"
port=$((15000 + (SLURM_JOB_ID * 16 + number) % 15000))

# In the background, because a shell runs its traps only between commands. Each signal cuts `wait` short.
"${srun[@]}" --kill-on-bad-exit=1 bash -c "$(
    declare -p run attempt python ranks_per_node interface meet_seconds first_node port
    declare -f fail start_node
); start_node" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

if [[ -e $attempt/cancelled ]]; then
    scancel "$job"
    exit 1
elif [[ -e $attempt/stopped ]]; then
    requeue "saved and stopped"
elif ((status == 0)) || [[ -e $attempt/done ]]; then
    exit 0
elif [[ -e $attempt/refused ]]; then
    echo "Not retrying: the error above would come again"
    exit 2
fi
for node in "${nodes[@]}"; do
    [[ -e $attempt/started-$node ]] || echo "error: node $node cannot write to $run, or did not start"
done
touch "$attempt/crashed"
crashes=("$attempts"/*/crashed)
if ((${#crashes[@]} > max_retries)); then
    echo "Giving up after ${#crashes[@]} crashes (max_retries)"
    exit 1
fi
requeue "crash ${#crashes[@]}, exit code $status"
