#!/usr/bin/env bash
# Generate under torchrun on any number of nodes, with a rank for each GPU, or one for each node
# without GPUs. RANKS_PER_NODE overrides that. A failed rank ends the job.
#
# Usage: sbatch [--nodes N] [--gpus-per-node N] slurm/torchrun.sbatch [serve] CONFIG [ARGUMENT...]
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

# Runs torchrun on one node. Its arguments are the nodes in order, a line each, and then torchrun's.
torchrun_node() {
  trap '' USR1 # srun passes it on to every process here, and only the server is to act on it
  TRITON_CACHE_DIR=$(python -m dist_specdec.runtime.slurm_node) || exit
  export TRITON_CACHE_DIR
  line=$(grep --line-number --line-regexp --fixed-strings "$SLURMD_NODENAME" <<<"$1") || exit
  exec python -m dist_specdec.runtime.torchrun_launcher --node-rank $((${line%%:*} - 1)) \
    --nproc-per-node "${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" "${@:2}"
}

# Rank 0, with the driver and any server, is on this node. torchrun would order them by name.
nodes=$({ echo "$SLURMD_NODENAME"; scontrol show hostnames; } | awk '!seen[$0]++')

# The nodes meet here, at a free port. Binding it without listening keeps it for torchrun alone.
coproc holder { exec python -c '
import socket, sys
held = socket.socket()
held.bind(("", 0))
held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
print(held.getsockname()[1], flush=True)
sys.stdin.read()'; }
read -r port <&"${holder[0]}"

# One task a node sees all of the job's GPUs there, and local rank i takes the i-th.
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
  bash -c "$(declare -f torchrun_node); torchrun_node \"\$@\"" bash "$nodes" \
  --nnodes "$SLURM_JOB_NUM_NODES" --master-addr "$HOSTNAME" --master-port "$port" \
  -m -- dist_specdec "$command" --config "$@" &
engine=$!
[[ $command != serve ]] || trap drain USR1
wait "$engine"
