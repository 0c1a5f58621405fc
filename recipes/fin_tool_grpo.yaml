# GRPO with a calculator, and ToolPO's credit on the tokens of each call.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: fin_grpo

data:
  finance: {figures: small}        # too hard for this policy without the calculator

tools: {use: [calculator], max_turns: 4, max_output_tokens: 16}

rewards:
  - {preset: outcome, weight: 4}   # only this reaches the words that choose the formula, before each call
  - reference_calls                # useful_calls needs no gold derivation

trainer:
  scale_rewards: none              # as in ToolPO
  max_steps: 42
  max_completion_length: 96
  eval_steps: 42
# """
