#!/usr/bin/env bash
# Spreads an ablation over a Slurm array. Each task takes the next run that no other has, so any size of array will do.
# From the folder that holds launch/, with the environment active and OUTPUT_DIR on a shared disk that has file locks:
#     sbatch [--array 0-N] launch/slurm_ablation.sh RECIPE OUTPUT_DIR [--key VALUE ...]
#SBATCH --job-name=rlprm-ablation
#SBATCH --array=0-3
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@900
set -euo pipefail
recipe=$1 output=${2%/}
shift 2

# Every task must find the same warm starts and PRMs.
export RLPRM_CACHE=${RLPRM_CACHE:-$(dirname "$output")/rlprm-cache}
rlprm ablate "$recipe" --output_dir "$output" --config_file launch/zero3.yaml \
    --devices "$(seq -s, 0 $((SLURM_GPUS_ON_NODE - 1)))" "$@" &
study=$!
out_of_time=
trap 'out_of_time=yes; kill "$study"' USR1
trap 'kill "$study"' TERM
# A trapped signal ends a wait, though the run goes on until it has saved.
status=0
wait "$study" || status=$?
while kill -0 "$study" 2>/dev/null; do wait "$study" || status=$?; done

if [ -n "$out_of_time" ]; then
    scontrol requeue "$SLURM_JOB_ID"
else
    exit "$status"
fi
