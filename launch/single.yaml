# One process, on the first GPU or else on the CPU.
# accelerate launch --config_file launch/single.yaml RECIPE
# Precision, accumulation and clipping come from the recipe, so this file serves CPUs and GPUs alike.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
gpu_ids: '0'
