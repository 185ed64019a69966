#!/usr/bin/env bash
# Generate on one node, with a private Ray that keeps to loopback and replaces failed ranks.
#
# Usage: sbatch [--gpus-per-node N] slurm/one-node.sbatch [serve] CONFIG [ARGUMENT...]
#
# With N GPUs a node, add --cpus-per-task of N + 2 and --mem of 4 x N + 8 GB. A job with less warns.
# A server drains on Slurm's warning of the time limit: SIGUSR1 to this script, 60 to 90 s before.
#SBATCH --job-name=dist-specdec
#SBATCH --nodes=1
#SBATCH --ntasks=1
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

TRITON_CACHE_DIR=$(python -m dist_specdec.runtime.slurm_node)
export TRITON_CACHE_DIR
unset RAY_ADDRESS
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
RAY_TMPDIR=$(mktemp -d "${RAY_TMPDIR:-/tmp}/job.XXXXXX")
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_TMPDIR

setsid python -m dist_specdec "$command" --config "$@" &
engine=$!
# Results are on disk as they finish, and Ray's shutdown can outlast the time that Slurm allows.
trap 'kill -KILL -- "-$engine" 2>/dev/null || true; wait 2>/dev/null; rm -rf "$RAY_TMPDIR"' EXIT
[[ $command != serve ]] || trap drain USR1
wait "$engine"
