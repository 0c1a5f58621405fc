# ZeRO-3 with the weights and the optimiser in the host's memory: slower, for when GPUs are short of it.
# accelerate launch --config_file launch/zero3_offload.yaml --num_processes N RECIPE
# Precision, accumulation and clipping come from the recipe, so this file serves CPUs and GPUs alike.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  offload_optimizer_device: cpu
  offload_param_device: cpu
