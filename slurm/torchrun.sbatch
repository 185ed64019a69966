#!/usr/bin/env bash
# Generate under torchrun on any number of nodes, with a rank for each GPU, or one for each node
# without GPUs. RANKS_PER_NODE overrides that. A failed rank ends the job.
#
# Usage: sbatch [--nodes N] [--gpus-per-node N] slurm/torchrun.sbatch [serve] CONFIG [ARGUMENT...]
#SBATCH --job-name=dist-specdec
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
command=generate
[[ ${1-} != serve ]] || { command=serve; shift; }
(($#)) || { echo "error: give a config file, then $command's arguments" >&2; exit 2; }
[[ ! -x .venv/bin/python ]] || PATH=$PWD/.venv/bin:$PATH

# The nodes meet at a store that holds a free port from its choice until this script ends.
coproc store { exec python -m dist_specdec.parallel.rendezvous; }
read -r port <&"${store[0]}"

# One task a node sees all of the job's GPUs there, and local rank i takes the i-th.
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
  python -m dist_specdec.runtime.torchrun_launcher \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
  --rdzv-backend c10d --rdzv-endpoint "$HOSTNAME:$port" --rdzv-conf is_host=0 \
  -m -- dist_specdec "$command" --config "$@"
