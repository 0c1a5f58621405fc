# Step credit with no reward model: rollouts fork into trees, and siblings are compared by their outcomes.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: fin_grpo

tree: {chains: 2, forks: 2, choose: entropy}

rewards:
  - tree_siblings                  # tree_grpo is Tree-GRPO as published

trainer:
  num_generations: 10              # leaves in a group
  per_device_train_batch_size: 10
# """
