# PPO with a value head, on outcome accuracy and the grounded PRM's step rewards.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: fin_grpo

rewards:
  - outcome
  - grounded_prm

trainer:
  preset: ppo
  num_generations: 8
  max_steps: 40                    # 20 rounds of sampling, two epochs each
  critic_learning_rate: 2.0e-4
  beta: 0.02
  eval_steps: 20
# """
