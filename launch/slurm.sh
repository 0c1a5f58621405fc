#!/usr/bin/env bash
# Trains under Slurm, and goes on from the last checkpoint after pre-emption or the time limit.
# From the folder that holds launch/, with the environment active and OUTPUT_DIR on a shared disk:
#     sbatch [--nodes N] launch/slurm.sh RECIPE OUTPUT_DIR [--key VALUE ...]
#SBATCH --job-name=rlprm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@900
set -euo pipefail
recipe=$1 output=${2%/}
shift 2

resume=()
if [ -e "$output/.lock" ] && ! flock --nonblock "$output/.lock" true; then
    echo "Another job is writing to $output."
    exit 1
elif [ -e "$output/summary.json" ]; then
    echo "$output is finished."
    exit
elif compgen -G "$output/checkpoint-*" >/dev/null; then
    resume=(--resume)
elif [ -e "$output/recipe.yaml" ]; then
    echo "$output was stopped before its first checkpoint. It is set aside, and the run starts again."
    mv "$output" "$output.unsaved-$(date +%s)"
fi

# The file asks for a checkpoint without starting the launcher's countdown to SIGKILL, as a signal would.
out_of_time=
trap 'out_of_time=yes; touch "$output/STOP" || true' USR1
# On pre-emption Slurm signals the ranks, which save, and it requeues the job itself.
trap : TERM
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=900
# Every node must find the same warm start and PRMs, now and after a requeue.
export RLPRM_CACHE=${RLPRM_CACHE:-$(dirname "$output")/rlprm-cache}

nodes=$SLURM_JOB_NUM_NODES
launcher=(--config_file launch/multi_node.yaml --num_machines "$nodes" --num_processes $((nodes * SLURM_GPUS_ON_NODE))
    --main_process_ip "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
    --main_process_port $((20000 + SLURM_JOB_ID % 10000)))
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' - \
    "${launcher[@]}" "$recipe" --output_dir "$output" "${resume[@]}" "$@" &
step=$!
# A trapped signal ends a wait, though the step goes on.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done

if [ -e "$output/summary.json" ]; then
    exit
elif [ -n "$out_of_time" ]; then
    scontrol requeue "$SLURM_JOB_ID"
else
    exit 1
fi
