#!/bin/bash
# sbatch --array=0-11 slurm/array.sbatch --config SWEEP_FILE [key=value ...]
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

first=0 # A sweep that is longer than MaxArraySize comes in pieces.
[[ ${1:-} =~ ^--first_job=([0-9]+)$ ]] && first=${BASH_REMATCH[1]} && shift
source "${KILNLM_DIR:-$SLURM_SUBMIT_DIR}/slurm/launch.sh" \
  --job_idx=$((first + ${SLURM_ARRAY_TASK_ID:?submit this with --array})) --job_cluster="$SLURM_ARRAY_JOB_ID" "$@"
