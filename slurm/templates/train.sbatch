#!/bin/bash
@@{directives}
#
# Trains, starts the ranks again after a fault, and requeues itself until training is done: only then does it exit 0.
# Written by `manyheads submit`; it can be edited and given to sbatch by hand.
# shellcheck disable=SC1090,SC1091,SC2016 # set-up lines source the site's files; a quoted $ is text

runs=(
@@{runs}
)
run=${runs[${SLURM_ARRAY_TASK_ID:-0}]}
srun=(@@{srun})
python=(@@{python})
python_here=(@@{python_here})
mail=(@@{mail})
ranks_per_node=@@{ranks_per_node}
gpus_per_node=@@{gpus_per_node}
spare_nodes=@@{spare_nodes}
hardware=@@{hardware}
interface=@@{interface}
snapshot_dir=@@{snapshot_dir}
meet_seconds=@@{meet_seconds}
max_retries=@@{max_retries} # after faults, since the last progress
max_stalls=@@{max_stalls} # attempts in a row that save no new checkpoint
export MANYHEADS_GPUS_PER_NODE=$gpus_per_node MANYHEADS_MIN_BANDWIDTH=@@{min_bandwidth}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=@@{save_seconds}

# srun refuses two kinds of memory request, and one may be inherited from the job that submitted this one.
unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE "${!SLURM_CPU_BIND@}"

# Requeueing an array's own id would restart every task.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
number=${SLURM_RESTART_COUNT:-0}
echo "=== attempt $((number + 1)) of job $job on $SLURM_JOB_NODELIST, $(date)"
began=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$job" --format=%S) || printf -v began '%(%s)T'
export MANYHEADS_SNAPSHOTS=${snapshot_dir:+$snapshot_dir/manyheads-$UID-$job}

# This script and the ranks talk through files here. It writes `stop`; they write `done`, `stopped`, `refused` or
# `diverged`. Each start of the ranks, a launch, has a folder within it.
attempts=$run/slurm/attempts/$job
attempt=$attempts/$number
export MANYHEADS_ATTEMPT=$attempt
trap 'touch "$attempt/stop"' USR1                      # the time limit is near
trap 'touch "$attempt/cancelled" "$attempt/stop"' USR2 # manyheads cancel
trap 'is_ending=1' TERM                                # the ranks get it too: stay while they save

fail() {
    echo "error: $*"
    exit 1
}

# Tells of an event. SLURM mails only about jobs, so one that is named after the event is queued and cancelled.
alert() {
    local event=$1 text=$2 messenger
    if ((${#mail[@]})); then
        messenger=$(sbatch --parsable --hold --job-name="${run##*/} $event" "${mail[@]}" --wrap=true) &&
            scancel "${messenger%%;*}"
    fi
    if [[ $MANYHEADS_ALERTS ]]; then
        timeout 60 "${python_here[@]}" -m manyheads.launcher.slurm.alerts "${run##*/} $event" "$run: $text"
    fi
}

give_up() {
    echo "$2"
    alert "$1" "$2"
    exit "${3:-1}"
}

# Sets `held` to the job's nodes, less any that SLURM has found dead.
ask_for_nodes() {
    local list
    list=$(squeue --noheader --jobs="$job" --format=%N) && [[ $list ]] || list=$SLURM_JOB_NODELIST
    mapfile -t held < <(scontrol show hostnames "$list")
}

# Notes for how long the job has held how many GPUs, which is what goodput is a share of.
note_allocation() {
    printf '%s %(%s)T %d\n' "$began" -1 $((SLURM_JOB_NUM_NODES * gpus_per_node)) >"$attempt/allocation.new" &&
        mv "$attempt/allocation.new" "$attempt/allocation"
}

# A step may have to start while SLURM still waits for a dead node to end the one before.
on_nodes() {
    local -n chosen=$1
    "${srun[@]}" --overlap --nodes=${#chosen[@]} --ntasks=${#chosen[@]} --nodelist="$(IFS=, && echo "${chosen[*]}")" "${@:2}"
}

# shellcheck disable=SC2317 # a trap calls it
clear_up() {
    if [[ $MANYHEADS_SNAPSHOTS && ! $is_ending ]]; then
        ask_for_nodes
        on_nodes held --immediate=10 --quiet rm -rf "$MANYHEADS_SNAPSHOTS"
    fi
    note_allocation
}

requeue() {
    # A job that SLURM is ending was cancelled, or is being requeued by SLURM itself; unless its time ran out.
    case $(squeue --noheader --states=all --jobs="$job" --format="%T %r") in
    RUNNING* | *TimeLimit*) echo "Requeueing: $*" ;;
    *) echo "SLURM ended this attempt" && exit 1 ;;
    esac
    clear_up
    trap - EXIT
    local excluded=
    if [[ ${next[left_out]} ]]; then
        excluded=$(squeue --noheader --jobs="$job" --format=%x)
        excluded=${excluded:+$excluded,}${next[left_out]}
        # Without those nodes the cluster may be too small, and the job would wait for ever.
        scontrol write batch_script "$job" - | sbatch --test-only --exclude="$excluded" 2>/dev/null || excluded=
    fi
    trap '' TERM # which the requeueing sends, before a job's exclusions may be changed
    scontrol requeue "$job" || give_up failed "error: SLURM refused to requeue job $job: submit again to go on"
    [[ $excluded ]] && scontrol update JobId="$job" ExcNodeList="$excluded"
    exit 1
}

# Runs on each node. It goes there as text, so that it can report a node that does not see the run folder.
# shellcheck disable=SC2317 # srun calls it
start_node() {
    local node=$SLURMD_NODENAME deadline=$((SECONDS + meet_seconds)) place=0
    trap : TERM
    trap '(($?)) && echo "$SLURMD_NODENAME 1" >"$launch/exit-$SLURMD_NODENAME"' EXIT
    echo "$SLURM_STEP_ID" >"$launch/started-$node" ||
        fail "node $node cannot write to $run: it must be on a shared file system"
    if [[ $interface ]] && ! grep -q "^ *$interface:" /proc/net/dev; then
        fail "node $node has no network interface $interface"
    fi
    until [[ ${nodes[place]} == "$node" ]]; do ((++place)); done
    if ((place > 0)); then
        case $(getent ahosts "$first_node") in
        127.* | ::1*) fail "on node $node, the first node's address $first_node is a loopback address" ;;
        esac
        until timeout 5 bash -c ': >"/dev/tcp/$0/$1"' "$first_node" "$port" 2>/dev/null; do
            ((SECONDS < deadline)) || fail "node $node cannot reach port $port of $first_node in $meet_seconds s"
            sleep 0.5
        done
    fi
    touch "$launch/checked-$node"
    # On the node's own disk: ranks that compile into one shared folder wait for its locks, and read half-written files.
    local cache=${SLURM_TMPDIR:-/tmp}/manyheads-$UID
    export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton} TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$cache/inductor}
    # torchrun tells of a dead rank only when the node's others have ended, and those may hang. So a shell tells at once,
    # and torchrun, which would bury the cause under a traceback from each node, is not told.
    local rank='trap : TERM; "$@"; code=$?; ((code == 0)) || echo "$SLURMD_NODENAME $code $RANK" >"$MANYHEADS_LAUNCH/exit-$RANK"'
    "${python[@]}" -m torch.distributed.run \
        --nnodes=${#nodes[@]} --node-rank="$place" --nproc-per-node="$ranks_per_node" \
        --master-addr="$first_node" --master-port="$port" --rdzv-conf="timeout=$((meet_seconds + 30))" \
        --no-python bash -c "$rank" rank "${python[-1]}" "$@"
}

# Runs Python with these arguments as every rank on `nodes`, until all have ended or one has failed.
launch_ranks() {
    first_node=$(scontrol show node "${nodes[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    [[ $first_node ]] || give_up failed "error: SLURM gave no address for node ${nodes[0]}"
    port=$((15000 + (SLURM_JOB_ID * 16 + number + launches * 997) % 15000))
    export MANYHEADS_LAUNCH=$launch
    # In the background, because a shell runs its traps only between commands.
    on_nodes nodes --kill-on-bad-exit=0 --wait=20 bash -c "$(
        declare -p run launch nodes python ranks_per_node interface meet_seconds first_node port
        declare -f fail start_node
    )"'; start_node "$@"' start_node "$@" &
    local step=$! deadline=
    while kill -0 "$step" 2>/dev/null; do
        sleep 0.5
        note_allocation
        if [[ ! $deadline ]] && compgen -G "$launch/exit-*" >/dev/null; then
            deadline=$((SECONDS + 2)) # so that the ranks have time to say why
            [[ -e $attempt/stopped || -e $attempt/done ]] && deadline=$((SECONDS + 20))
        fi
        [[ $deadline ]] && ((SECONDS > deadline)) && break
    done
    cat "$launch"/exit-* >"$launch/exits" 2>/dev/null # before those that are killed now add theirs
    if kill -0 "$step" 2>/dev/null; then
        scancel --signal=KILL "$SLURM_JOB_ID.$(cat "$launch"/started-* | head -n 1)"
        timeout 10 tail --pid="$step" --sleep-interval=0.2 --follow /dev/null || pkill -KILL --parent "$step"
    fi
    wait "$step" && [[ ! -s $launch/exits ]]
}

# Has these nodes make a checkpoint of the snapshots that they hold.
save_snapshots() {
    local nodes=("$@") launch=$launch/rescue launches=$((launches + 7))
    if ((${#nodes[@]})) && [[ $MANYHEADS_SNAPSHOTS ]] && mkdir "$launch"; then
        launch_ranks -m manyheads.launcher.slurm.rescue "$run"
    fi
}

# Runs on a few other nodes. Some versions of SLURM keep a job that has lost this script's node, and it would stand idle.
# shellcheck disable=SC2317 # srun calls it
deputise() {
    local beat
    while [[ " ${held[*]} " == *" $script_node "* ]]; do
        beat=$(<"$attempt/allocation")
        sleep 10
        [[ $(<"$attempt/allocation") == "$beat" ]] && ask_for_nodes
    done
    mkdir "$attempt/deputy" || exit # another has taken over
    exec >>"$log" 2>&1
    unset "${!SLURM_CPU_BIND@}" SLURM_NO_KILL SLURM_GRES
    local fault="SLURM has lost node $script_node, which ran the batch script"
    local launch=$attempt/deputy launches=-8
    echo "error: $fault"
    save_snapshots "${held[@]}"
    alert requeued "$fault"
    requeue "a job cannot go on without its script"
}

appoint_deputies() {
    local script_node=$SLURMD_NODENAME log deputies
    log=$(readlink "/proc/$$/fd/1")
    ask_for_nodes
    mapfile -t deputies < <(printf '%s\n' "${held[@]}" | grep -vxF "$script_node" | shuf -n 3)
    ((${#deputies[@]})) || return
    local srun_options=(--overlap --no-kill --gres=none --nodes=${#deputies[@]} --ntasks=${#deputies[@]})
    srun "${srun_options[@]}" --nodelist="$(IFS=, && echo "${deputies[*]}")" bash -c "$(
        declare -p script_node log held run job number began attempt next mail srun python python_here \
            ranks_per_node gpus_per_node interface meet_seconds
        declare -f fail alert give_up ask_for_nodes note_allocation on_nodes clear_up requeue start_node launch_ranks \
            save_snapshots deputise
    ); deputise" &>/dev/null &
}

mkdir -p "$attempt" || fail "node $SLURMD_NODENAME cannot write to $run"
trap clear_up EXIT

set -e
trap 'give_up failed "error: a set-up line failed: ${BASH_COMMAND%%[ =]*} ..."' ERR # the rest of it may be a secret
@@{setup}
trap - ERR
set +e

find "$run/checkpoints" -maxdepth 1 -name 'step-*[0-9]' 2>/dev/null | sort | tail -n 1 >"$attempt/began-at"
if ((number >= max_stalls)) && cmp -s "$attempt/began-at" "$attempts/$((number - max_stalls))/began-at"; then
    give_up stalled "Giving up: $max_stalls attempts in a row saved no new checkpoint (max_stalls)"
fi

declare -A next
appoint_deputies
for ((launches = 0; ; launches++)); do
    launch=$attempt/launch-$launches
    ask_for_nodes
    answer=$("${python_here[@]}" -m manyheads.launcher.slurm.recovery "$run" "$launch" "${held[@]}" \
        --wanted=$((SLURM_JOB_NUM_NODES - spare_nodes)) --ranks-per-node="$ranks_per_node" \
        --max-retries="$max_retries" --hardware="$hardware") || give_up failed "error: no launch could be planned"
    while read -r key value; do next[$key]=$value; done <<<"$answer"
    read -r -a nodes <<<"${next[nodes]}"
    read -r -a overrides <<<"${next[overrides]}"
    read -r -a rescuers <<<"${next[rescuers]}"
    [[ ${next[stall]} ]] && alert stalled "${next[fault]}"
    save_snapshots "${rescuers[@]}"

    if [[ ${next[action]} != train ]]; then
        [[ ${next[action]} == requeue ]] || give_up failed "${next[reason]}"
        alert requeued "${next[fault]}"
        requeue "${next[reason]}"
    fi
    if [[ ${next[fault]} ]]; then
        (
            until [[ -e $launch/training || -e $launch/exits ]]; do sleep 1; done
            [[ -e $launch/training ]] && alert recovered "${next[fault]}"
        ) &
    fi
    launch_ranks -m manyheads train "$run/config.yaml" "${overrides[@]}"
    status=$?

    if [[ -e $attempt/cancelled ]]; then
        clear_up
        scancel "$job"
        exit 1
    elif [[ -e $attempt/stopped ]]; then
        requeue "saved and stopped"
    elif ((status == 0)) || [[ -e $attempt/done ]]; then
        alert finished "Training is done"
        exit 0
    elif [[ -e $attempt/diverged ]]; then
        give_up diverged "Not retrying: the run has diverged"
    elif [[ -e $attempt/refused ]]; then
        [[ -e $launch/training ]] && launch=$attempt save_snapshots "${nodes[@]}"
        [[ ${overrides[*]} ]] && requeue "the layout for fewer nodes did not work"
        give_up failed "Not retrying: the error above would come again" 2
    elif [[ $is_ending ]]; then
        requeue "its time ran out"
    fi
done
