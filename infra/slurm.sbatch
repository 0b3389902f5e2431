#!/usr/bin/env bash
# Starts Ray on the allocation, runs one job on it, and exits with that job's status.
# A crash is requeued twice, and a regression ends it with status 3.
# With ray-eval's environment active:  sbatch --nodes=4 infra/slurm.sbatch JOB.yaml [FLAG...]
#SBATCH --job-name=ray-eval
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --no-kill
set -euo pipefail

# In the environment, where other users of a node cannot read it.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# This script runs on the first node. The port lies outside the ranges that Ray's workers take.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address="${nodes[0]}:$port"

steps=()
start_ray() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_ON_NODE" --overlap \
        ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" "${@:2}" &
    steps+=("$!")
}
finish() {
    local status=$?
    # Only this job's own steps are ended: a node may run other people's Ray.
    kill "${steps[@]}" 2>/dev/null || true
    wait
    case $status in
        0 | 2 | 3 | 4 | 130 | 143) ;; # a verdict, a wrong job, or one that was stopped
        *) ((${SLURM_RESTART_COUNT:-0} >= 2)) || scontrol requeue "$SLURM_JOB_ID" || true ;;
    esac
}
trap finish EXIT
trap 'exit 143' TERM

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
until ray health-check --address "$address" >/dev/null 2>&1; do
    if ! kill -0 "${steps[0]}" 2>/dev/null || ((SECONDS > 300)); then
        echo "Ray's head did not start on ${nodes[0]}." >&2
        exit 1
    fi
    sleep 1
done
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$address"
done

# Nodes are put to work as they join. A requeued job keeps its id, and so the regressions it found.
ray-eval run "$@" --address "$address" --fail-on-regression \
    --launch-id "slurm-${SLURM_CLUSTER_NAME:-}-$SLURM_JOB_ID"
