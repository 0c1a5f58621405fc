# ZeRO-3 on several machines that share the run's folder. Run this on each, with N counting the ranks of them all:
# accelerate launch --config_file launch/multi_node.yaml --num_machines M --num_processes N \
#     --main_process_ip FIRST_MACHINE --machine_rank 0..M-1 RECIPE --output_dir SHARED_FOLDER
# Precision, accumulation and clipping come from the recipe, so this file serves CPUs and GPUs alike.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 2
num_processes: 2
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
same_network: true
rdzv_backend: static
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  offload_optimizer_device: none
  offload_param_device: none
  deepspeed_multinode_launcher: standard
