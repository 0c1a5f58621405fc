# One process, on the CPU or on the one GPU that CUDA_VISIBLE_DEVICES names.
# accelerate launch --config_file launch/single.yaml RECIPE
# Precision, accumulation and clipping come from the recipe, so this file serves CPUs and GPUs alike.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
