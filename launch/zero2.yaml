# DeepSpeed ZeRO-2 on one machine: gradients and the optimiser are sharded.
# accelerate launch --config_file launch/zero2.yaml --num_processes N RECIPE
# Precision, accumulation and clipping come from the recipe, so this file serves CPUs and GPUs alike.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  offload_optimizer_device: none
  offload_param_device: none
