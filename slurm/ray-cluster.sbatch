#!/usr/bin/env bash
# Generate on a Ray cluster that spans the job's nodes and ends with it. Failed ranks are replaced.
#
# Usage: sbatch [--nodes N] [--gpus-per-node N] slurm/ray-cluster.sbatch [serve] CONFIG [ARGUMENT...]
#
# With N GPUs a node, add --cpus-per-task of N + 2 and --mem of 4 x N + 8 GB. A job with less warns.
# A server drains on Slurm's warning of the time limit: SIGUSR1 to this script, 60 to 90 s before.
#SBATCH --job-name=dist-specdec
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
command=generate
[[ ${1-} != serve ]] || { command=serve; shift; }
(($#)) || { echo "error: give a config file, then $command's arguments" >&2; exit 2; }
[[ ! -x .venv/bin/python ]] || PATH=$PWD/.venv/bin:$PATH

# At the limit itself Slurm ends the ranks too, so a server must drain before. `generate` goes on.
drain() {
  trap '' USR1
  kill -USR1 "$engine"
  wait "$engine" || exit $(($? == 138 ? 0 : $?)) # 138: it was starting, and had nothing to drain
  exit 0
}
if [[ $command == serve ]]; then trap 'exit 0' USR1; else trap '' USR1; fi

unset RAY_ADDRESS
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

# Runs one Ray node until SIGTERM, on free ports and with only what Slurm gave the job here.
# Prints the cluster's address once the node is up.
ray_node() {
  TRITON_CACHE_DIR=$(python -m dist_specdec.runtime.slurm_node) || exit
  export TRITON_CACHE_DIR
  scratch=$(mktemp -d "${RAY_TMPDIR:-/tmp}/job.XXXXXX") || exit
  # Ray has nothing to save, and its own shutdown can outlast the time that Slurm allows.
  stop() {
    trap '' TERM
    kill -KILL -- -$! 2>/dev/null || true
    wait 2>/dev/null
    rm -rf "$scratch"
  }
  # Slurm and `finish` both send SIGTERM. The second may cut the first's trap short, so each cleans up.
  trap 'stop; exit 0' TERM
  trap stop EXIT
  setsid python -m dist_specdec.runtime.ray.node --block --temp-dir "$scratch" "$@" \
    --num-cpus "$SLURM_CPUS_ON_NODE" --num-gpus "${SLURM_GPUS_ON_NODE:-0}" \
    --object-store-memory $((80 << 20)) --min-worker-port 0 --max-worker-port 0 \
    --dashboard-agent-listen-port 0 >"$scratch/log" 2>&1 &
  until [[ -s $scratch/ray_current_cluster ]]; do
    kill -0 $! 2>/dev/null || { cat "$scratch/log" >&2; exit 1; }
    sleep 0.2
  done
  printf '%s\n' "$(<"$scratch/ray_current_cluster")"
  wait $! || cat "$scratch/log" >&2
}

finish() {
  set +e
  kill -KILL "${engine-}" # its results are on disk as they finish
  kill "$head"
  scancel --signal TERM "$SLURM_JOB_ID" # reaches the workers, and not this script
  wait
} 2>/dev/null

trap finish EXIT
exec 3< <(ray_node --head --port 0 --include-dashboard false --no-monitor)
head=$!
read -r -t 300 -u 3 address || { echo "error: the Ray head did not start" >&2; exit 1; }

if ((workers = SLURM_JOB_NUM_NODES - 1)); then
  exec 4< <(srun --nodes "$workers" --ntasks "$workers" --exclude "$SLURMD_NODENAME" \
    --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    bash -c "$(declare -f ray_node); ray_node \"\$@\"" bash --address "$address")
  for _ in $(seq "$workers"); do
    read -r -t 300 -u 4 || { echo "error: a Ray worker did not start" >&2; exit 1; }
  done
fi

RAY_ADDRESS=$address python -m dist_specdec "$command" --config "$@" &
engine=$!
[[ $command != serve ]] || trap drain USR1
wait "$engine"
