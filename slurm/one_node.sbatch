#!/bin/bash
# sbatch --gres=gpu:4 --cpus-per-task=32 --mem-per-gpu=32G slurm/one_node.sbatch --config FILE [--job_idx K] [key=value ...]
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

source "${KILNLM_DIR:-$SLURM_SUBMIT_DIR}/slurm/launch.sh" --job_cluster="$SLURM_JOB_ID" "$@"
