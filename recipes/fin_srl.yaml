# Supervised RL: the policy writes one step at a time, and is rewarded for its likeness to the gold step.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: fin_grpo

rewards:
  - expert_step

trainer:
  max_steps: 72                    # an update samples about half the tokens of one on whole answers
# """
