#!/usr/bin/env bash
# Generate on one node, with a private Ray that keeps to loopback and replaces failed ranks.
#
# Usage: sbatch [--gpus-per-node N] slurm/one-node.sbatch [serve] CONFIG [ARGUMENT...]
#
# With N GPUs a node, add --cpus-per-task of N + 2 and --mem of 4 x N + 8 GB. A job with less warns.
#SBATCH --job-name=dist-specdec
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
command=generate
[[ ${1-} != serve ]] || { command=serve; shift; }
(($#)) || { echo "error: give a config file, then $command's arguments" >&2; exit 2; }
[[ ! -x .venv/bin/python ]] || PATH=$PWD/.venv/bin:$PATH

TRITON_CACHE_DIR=$(python -m dist_specdec.runtime.slurm_node)
export TRITON_CACHE_DIR
unset RAY_ADDRESS
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
RAY_TMPDIR=$(mktemp -d "${RAY_TMPDIR:-/tmp}/job.XXXXXX")
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_TMPDIR

setsid python -m dist_specdec "$command" --config "$@" &
# Results are on disk as they finish, and Ray's shutdown can outlast the time that Slurm allows.
trap 'kill -KILL -- -$! 2>/dev/null || true; wait 2>/dev/null; rm -rf "$RAY_TMPDIR"' EXIT
wait $!
