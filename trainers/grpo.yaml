# rlprm.GRPOTrainer. The other keys are arguments of TRL's GRPOConfig.
algorithm: grpo
num_generations: 8
per_device_train_batch_size: 8     # one group a pass, so its prompt is computed once
gradient_accumulation_steps: 4     # four groups an update, on each rank
per_device_eval_batch_size: 96
max_completion_length: 256
learning_rate: 1.0e-5
lr_scheduler_type: constant
num_train_epochs: 1
logging_steps: 1
save_steps: 10
save_total_limit: 2
report_to: wandb
