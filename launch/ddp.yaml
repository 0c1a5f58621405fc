# DDP on one machine: each rank holds everything. It suits LoRA, and small models.
# accelerate launch --config_file launch/ddp.yaml --num_processes N RECIPE
# Precision, accumulation and clipping come from the recipe, so this file serves CPUs and GPUs alike.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
