# PPO with a value head, on outcome accuracy and the grounded PRM's step rewards.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: fin_grpo

rewards:
  - {preset: outcome, weight: 0.33}   # fin_grpo's balance, with returns that stay near 1 in size
  - {preset: grounded_prm, credit: survivor}

trainer:
  preset: ppo
  num_iterations: 1                # here fresh rollouts cost little more than a second epoch
  beta: 0
  max_steps: 32
  critic_learning_rate: 2.0e-4
  eval_steps: 16
# """
