# Sourced by the sbatch scripts, with train.py's arguments. Runs torchrun on each node, and requeues
# the job if the time limit or preemption stopped it after a save.
# shellcheck shell=bash
root=${KILNLM_DIR:-$SLURM_SUBMIT_DIR}
python=${KILNLM_PYTHON:-python}
max_restarts=50
# Requeueing $SLURM_JOB_ID could requeue a whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

# The script's own --gres silently wins over any --gpus* option, so check that the job got what was asked for.
count() { awk -v RS=, -F: '{ sum += $NF } END { print sum + 0 }' <<<"$1"; } # Adds up [type:]N,...
gpus=${SLURM_GPUS_ON_NODE:-1}
for asked in "$(count "${SLURM_GPUS_PER_NODE:-}")" "$(count "${SLURM_GPUS_PER_TASK:-}")" \
  "$(count "${SLURM_GPUS_PER_SOCKET:-}")" $((($(count "${SLURM_GPUS:-}") - 1) / SLURM_JOB_NUM_NODES + 1)); do
  if ((asked > gpus)); then
    echo "error: $asked GPUs a node were asked for, and the job has $gpus: submit it with --gres=gpu:$asked," \
      "or with --gres=none beside any --gpus option" >&2
    exit 2
  fi
done
if ((${SLURM_CPUS_ON_NODE:-8} < 4 * gpus)); then
  echo "warning: $gpus GPUs share ${SLURM_CPUS_ON_NODE:-8} cores here. Give them --cpus-per-task=$((8 * gpus))" \
    "and --mem-per-gpu=32G, if the nodes have that many" >&2
fi
# Triton's cache would follow TORCHINDUCTOR_CACHE_DIR to shared storage, where jobs that compile at once fail.
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-${SLURM_TMPDIR:-/tmp}/triton_$UID}

requeue() {
  ((${SLURM_RESTART_COUNT:-0} < max_restarts)) && scontrol requeue "$job" && return
  echo "not requeued: SLURM refused, or it has had the $max_restarts restarts that slurm/launch.sh allows" >&2
  return 1
}
warned='' cancelled='' folder=''
# torchrun dies of USR1, so the warning reaches the workers as a stop file.
stop() { [[ -z $folder ]] || { mkdir -p -- "$folder" && touch -- "$folder/STOP"; }; }
trap 'warned=1; stop' USR1
# The workers get TERM too, and this shell must outlive them while they save. If the time limit has come before they
# could save, the job goes on from its last checkpoint.
trap 'cancelled=1; [[ $(squeue --noheader --jobs="$job" --format=%r) != TimeLimit ]] || requeue' TERM

folder=$("$python" "$root/slurm/run_folder.py" "$@") || exit
[[ ${SLURM_RESTART_COUNT:-0} == 0 ]] || rm -f -- "$folder/STOP"
[[ -z $warned ]] || stop
before=$(cat -- "$folder/summary.json" 2>/dev/null)

if ((SLURM_JOB_NUM_NODES > 1)); then
  # A node's name in SLURM need not be a host name, so ask for its address.
  first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
  address=$(scontrol show node "$first_node" | grep -o 'NodeAddr=[^ ]*') || exit
  rendezvous=(--nnodes="$SLURM_JOB_NUM_NODES" --master_addr="${address#*=}"
    --master_port=$((15000 + SLURM_JOB_ID % 15000)))
else
  rendezvous=(--standalone --local_addr=127.0.0.1) # It takes a free port, so jobs can share a node.
fi
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-300}
# The nodes keep SLURM's order, which puts rank 0 on this shell's node. The two talk through STOP and summary.json, and
# another node might see those late. Once one node has ended, --wait keeps the others from waiting for it for an hour.
# shellcheck disable=SC2016
srun --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 \
  --wait="$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' torchrun \
  "$python" -m torch.distributed.run "${rendezvous[@]}" --nproc_per_node="$gpus" "$root/train.py" "$@" &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done # A trapped signal ends a wait early.
wait $step
code=$?

# torchrun loses its workers' exit codes, so ask the run itself.
summary=$(cat -- "$folder/summary.json" 2>/dev/null)
if [[ $summary != "$before" ]] && grep -q '^  "status": "stopped"' <<<"$summary"; then
  code=0
  # Under preemption with a grace time, the workers get TERM and this shell doesn't.
  if [[ -z $cancelled ]] && { [[ $warned ]] || grep -q '^  "stop_reason": "SIGTERM"' <<<"$summary"; }; then
    [[ $(squeue --noheader --jobs="$job" --format=%T) != RUNNING ]] || requeue || code=1
  fi
elif [[ $warned ]]; then
  rm -f -- "$folder/STOP"
fi
exit $code
