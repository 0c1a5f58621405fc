# GRPO for questions about reports, sized for a CPU. The policy reads the few rows that match a question, writes one
# expression, and a calculator works it out. It is shown a few worked solutions, and then learns from answers alone.
# Point it at your sheet with `--data.train questions.xlsx --data.eval held_out.xlsx`.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
model: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0

data:
  train: questions.csv
  validation: 0.1                  # held out of the training file, by report
  evidence: {passages: 3, min_relevance: 0.8}   # a larger policy can read more

tools: {use: [calculator], format: equations, max_turns: 3, max_output_tokens: 24}

warm_start: {examples: 64, epochs: 2, batch_size: 4, learning_rate: 1.0e-3, one_expression: true}

rewards:
  - preset: outcome
    options: {optional_scale: true}   # 140 is right for "140 million"; "140 thousand" is not

trainer:
  preset: grpo
  per_device_train_batch_size: 64  # 8 problems an update, in one pass that computes the instructions once
  gradient_accumulation_steps: 1
  per_device_eval_batch_size: 64
  max_steps: 40
  learning_rate: 2.0e-4
  lr_scheduler_type: linear
  max_completion_length: 56
  eval_steps: 20
  save_steps: 20
# """
