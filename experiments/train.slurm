#!/usr/bin/env bash
# One run over several nodes, one process for each GPU. From the checkout:
#   sbatch experiments/train.slurm tcfc_formal --data-dir DIR
# docs/clusters.md has the steps to take first on the login node.
#SBATCH --job-name=mpdl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail
export MPDL_PYTHON=${MPDL_PYTHON:-$PWD/.venv/bin/python} HF_HUB_OFFLINE=1
srun ./run.sh "$@" --cluster
