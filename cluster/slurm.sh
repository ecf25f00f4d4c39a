#!/usr/bin/env bash
# A run under Slurm, over as many jobs as it takes. From an environment that has distrl:
#
#     sbatch cluster/slurm.sh atari run_dir=runs/atari actors.count=28
#
# The arguments are those of `distrl train`, and must give a run_dir. Two minutes before the time
# limit, Slurm signals this script; the run saves, and the job is queued again to resume it.
#SBATCH --job-name=distrl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 { print $1 }')
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN

# Ending these steps ends this job's Ray. `ray stop` would also end other jobs' on the same nodes.
steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true' EXIT
start_ray() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" \
    ray start --block --disable-usage-stats --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
  steps+=($!)
}

start_ray "${nodes[0]}" --head --node-ip-address="$head" --port="$port" \
  --include-dashboard=false --temp-dir="/tmp/ray-$SLURM_JOB_ID"
until ray health-check --address="$head:$port" >/dev/null 2>&1; do
  if ((SECONDS > 300)) || ! kill -0 "${steps[0]}" 2>/dev/null; then
    echo "error: Ray's head did not start on ${nodes[0]}. Its messages are above." >&2
    exit 1
  fi
  sleep 1
done
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$head:$port"
done

distrl train "$@" --resume "ray_address=$head:$port" &
driver=$!
warned=false
trap 'warned=true; kill -TERM "$driver"' USR1
# When Slurm preempts or cancels the job, it decides itself whether that is queued again.
trap 'kill -TERM "$driver"' TERM

# A signal cuts `wait` short, so only the second gives the driver's own status.
while kill -0 "$driver" 2>/dev/null; do
  wait "$driver" || true
done
status=0
wait "$driver" || status=$?
if $warned && ((status == 143)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
