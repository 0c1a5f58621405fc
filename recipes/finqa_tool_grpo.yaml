# GRPO with a calculator on FinQA (github.com/czyssrs/FinQA), with calls judged against its programs.
# Point it at your copy with `--data.train FILE --data.eval FILE`.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: finqa_grpo

tools: {use: [calculator], max_turns: 5, max_output_tokens: 24}

rewards:
  - preset: outcome
    options: {optional_scale: true}
  - reference_calls

trainer:
  scale_rewards: none
  max_completion_length: 96
# """
