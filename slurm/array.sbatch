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
task=$((first + ${SLURM_ARRAY_TASK_ID:?submit this with --array}))
if [[ ${1:-} == --jobs=* ]]; then # A study's round lists jobs of several sweeps, each as a number and a settings file.
  read -r number config < <(sed -n "$((task + 1))p" -- "${1#--jobs=}")
  set -- --job_idx="$number" --config "$config" over_write=false
else
  set -- --job_idx="$task" "$@"
fi
source "${KILNLM_DIR:-$SLURM_SUBMIT_DIR}/slurm/launch.sh" "$1" --job_cluster="$SLURM_ARRAY_JOB_ID" "${@:2}"
