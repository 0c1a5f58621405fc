# Supervised RL on single steps, then GRPO on whole answers, in one run.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: fin_grpo

rewards:
  - {preset: expert_step, options: {rounds: 18}}
  - outcome
# """
