#!/bin/bash
# sbatch --nodes=4 --gres=gpu:8 --cpus-per-task=64 --mem-per-gpu=32G slurm/multi_node.sbatch --config FILE [key=value ...]
#SBATCH --nodes=2
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

source "${KILNLM_DIR:-$SLURM_SUBMIT_DIR}/slurm/launch.sh" --job_cluster="$SLURM_JOB_ID" "$@"
