#!/usr/bin/env bash
# A run under Slurm, over as many jobs as it takes. From an environment that has distrl:
#
#     sbatch cluster/slurm.sh atari run_dir=runs/atari actors.count=28
#
# The arguments are those of `distrl train`, and must give a run_dir. Options before the script's
# name replace those below, so `sbatch --gres=none --nodes=1 ...` asks for one node and no GPU.
# Two minutes before the time limit, Slurm signals this script; the run saves, and the job is
# queued again to resume it. A job that is preempted saves too, within Slurm's KillWait.
#SBATCH --job-name=distrl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=48G
#SBATCH --gres=gpu:1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Debian maps a host's own name to 127.0.1.1, at which no other node could reach it.
head=$(
  { getent ahostsv4 "${nodes[0]}" || true; hostname --all-ip-addresses | tr ' ' '\n'; } |
    awk '$1 ~ /^[0-9.]+$/ && $1 !~ /^127\./ && !found++ { print $1 }'
)
address=${head:=127.0.0.1}:$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN

# To preempt a job, Slurm sends SIGTERM to all its processes, and Ray has to outlive that for the
# run to save. So Ray starts with the signal blocked. The head also runs outside `srun`, which
# answers a SIGTERM by killing its step.
blocked='import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.execvp(sys.argv[1], sys.argv[1:])'
ray_start=(python -c "$blocked" ray start --block --disable-usage-stats)
ray_start+=(--num-cpus="$SLURM_CPUS_PER_TASK" --object-store-memory=1000000000)

"${ray_start[@]}" --head --node-ip-address="$head" --port="${address#*:}" \
  --include-dashboard=false --temp-dir="/tmp/ray-$SLURM_JOB_ID" &
ray_head=$!
steps=()
# This ends only this job's Ray. `ray stop` would also end other jobs' on the same nodes.
trap '{ kill -KILL "$ray_head" || true; kill "${steps[@]}" || true; } 2>/dev/null' EXIT
until ray health-check --address="$address" >/dev/null 2>&1; do
  if ((SECONDS > 300)) || ! kill -0 "$ray_head" 2>/dev/null; then
    echo "error: Ray's head did not start on ${nodes[0]}. Its messages are above." >&2
    exit 1
  fi
  sleep 1
done
for node in "${nodes[@]:1}"; do
  # From Slurm 22.05, a step does not inherit the job's CPUs for each task.
  srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$node" \
    "${ray_start[@]}" --address="$address" &
  steps+=($!)
done

# Settings that are `auto` fit the nodes that have joined by the time the run starts.
python - "$address" "${#nodes[@]}" <<'PYTHON'
import sys, time, ray
ray.init(address=sys.argv[1], logging_level="CRITICAL")
deadline, wanted = time.monotonic() + 300, int(sys.argv[2])
while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"error: {joined} of {wanted} nodes have joined Ray. Their messages are above.")
    time.sleep(1)
PYTHON

distrl train "$@" --resume "ray_address=$address" &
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
