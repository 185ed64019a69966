#!/usr/bin/env bash
# Generate on one node, with a private Ray that keeps to loopback and replaces failed ranks.
#
# Usage: sbatch [--gpus-per-node N] slurm/one-node.sbatch [serve] CONFIG [ARGUMENT...]
#
# The CPUs and memory below are for up to 8 GPUs a node: 1 CPU and 4 GB each, plus 2 and 8 GB.
#SBATCH --job-name=dist-specdec
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=10
#SBATCH --mem=40G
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
