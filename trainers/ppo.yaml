# rlprm.PPOTrainer. The other keys are arguments of rlprm.PPOConfig, which extends TRL's GRPOConfig.
algorithm: ppo
num_generations: 4                 # may be 1, but rollouts of one prompt share its cost
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_iterations: 2                  # epochs over each batch; each is an update
beta: 0.05                         # the KL penalty in each token's reward
per_device_eval_batch_size: 96
max_completion_length: 256
learning_rate: 1.0e-5
critic_learning_rate: 1.0e-4
lr_scheduler_type: constant
num_train_epochs: 1
logging_steps: 1
save_steps: 10
save_total_limit: 2
report_to: wandb
