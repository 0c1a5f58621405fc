# finqa_grpo with a call for each operation, and ToolPO's credit for the calls that FinQA's programs make.
# Point it at your copy with `--data.train FILE --data.eval FILE`.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: finqa_grpo

tools: {max_turns: 5}
warm_start: {one_expression: false}

rewards:
  - preset: outcome
    options: {optional_scale: true}
  - reference_calls

trainer:
  scale_rewards: none              # as in ToolPO
  max_completion_length: 96
# """
