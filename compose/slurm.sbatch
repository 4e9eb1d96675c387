#!/bin/bash
# grainflow under Slurm, with a worker per allocated GPU. See docs/deployment.md.
#
#   sbatch --nodes=4 slurm.sbatch python my_job.py                  a cluster for one program, which ends with it
#   GRAINFLOW_ADDRESS=broker-host sbatch --array=1-8 slurm.sbatch   workers for a broker that runs elsewhere
#
# Submit with `grainflow` on PATH, from an installation that the nodes share. Flags to sbatch override these:
#SBATCH --job-name=grainflow
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --gres=gpu:1
#SBATCH --time=1:00:00
#SBATCH --no-kill
set -euo pipefail

fail() {
    echo "slurm.sbatch: $*" >&2
    exit 2
}

# squeue prints [days-][hours:]minutes:seconds, or a word where there is no limit.
seconds_left() {
    local left
    left=$(squeue --noheader --jobs "$job" --format %L)
    if [[ $left =~ ^(([0-9]+)-)?(([0-9]+):)?([0-9]+):([0-9]+)$ ]]; then
        local part=("${BASH_REMATCH[@]}")
        echo $((10#0${part[2]} * 86400 + 10#0${part[4]} * 3600 + 10#${part[5]} * 60 + 10#${part[6]}))
    fi
}

[[ -n ${SLURM_JOB_ID:-} ]] || fail "submit this with sbatch"
command -v grainflow >/dev/null || fail "grainflow is not on PATH: activate its environment before sbatch"
[[ $# -gt 0 || -n ${GRAINFLOW_ADDRESS:-} ]] || fail "give a command to run, or set GRAINFLOW_ADDRESS to a broker's"
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# Each of a GPU's four lanes can keep a core busy. With --cpus-per-gpu above, sbatch would refuse --cpus-per-task.
cores=$((4 * ${SLURM_GPUS_ON_NODE:-0}))
if ((${SLURM_CPUS_PER_TASK:-1} < cores)); then
    echo "slurm.sbatch: the GPUs may wait for cores: pass --cpus-per-task=$cores, which is 4 for each" >&2
fi

# Not every Slurm ends what a script leaves running.
trap 'jobs -p | xargs -r kill 2>/dev/null || true' EXIT

broker=
if [[ -z ${GRAINFLOW_ADDRESS:-} ]]; then
    # In the environment, so that it reaches nodes that share no home folder.
    GRAINFLOW_TOKEN=$(grainflow token)
    port=$(python3 -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
    export GRAINFLOW_TOKEN GRAINFLOW_ADDRESS=$SLURMD_NODENAME:$port
    echo "the broker is at $GRAINFLOW_ADDRESS" >&2
    grainflow broker --bind "0.0.0.0:$port" &
    broker=$!
elif [[ -z ${GRAINFLOW_LIFETIME:-} ]] && left=$(seconds_left) && [[ -n $left ]]; then
    # The cluster outlives this job, so the workers hand their state over before the time limit.
    export GRAINFLOW_LIFETIME=$((left > 120 ? left - 60 : left / 2))s
fi

# Some versions of srun do not inherit --cpus-per-task. --overlap leaves the command free to start steps too.
workers=(srun --overlap --no-kill --kill-on-bad-exit=0 --wait=0 --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}"
    --job-name grainflow-workers grainflow worker)
[[ $# -gt 0 ]] || exec "${workers[@]}"

"${workers[@]}" &
step=$!
"$@" &
program=$!

# With a broker of its own, a program whose workers have all failed would wait out the time limit.
if [[ -n $broker ]]; then
    while kill -0 "$program" 2>/dev/null && kill -0 "$step" 2>/dev/null; do sleep 1; done
    if ! kill -0 "$step" 2>/dev/null && ! wait "$step"; then
        fail "the workers failed: see above, or submit 'grainflow doctor' with srun"
    fi
fi
status=0
wait "$program" || status=$?

# A signal to srun itself would kill the workers, where this one drains them.
step_id=$(squeue --noheader --steps --jobs "$job" --format '%i %j' | sed -n 's/ grainflow-workers$//p') || true
if [[ -n $step_id ]] && scancel --signal TERM "$step_id"; then
    wait "$step" || true
fi
exit "$status"
