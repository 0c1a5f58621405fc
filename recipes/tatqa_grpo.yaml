# GRPO on the arithmetic questions of TAT-QA (github.com/NExTplusplus/TAT-QA), sized for a CPU.
# Point it at your copy with `--data.train FILE --data.eval FILE`.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: report_grpo

data:
  train: TAT-QA/dataset_raw/tatqa_dataset_dev.json
  eval: TAT-QA/dataset_raw/tatqa_dataset_test_gold.json
  where: {answer_type: arithmetic}

warm_start: {examples: 32, epochs: 3}   # a user's case: a few worked solutions, and hundreds of answers

trainer:
  per_device_train_batch_size: 32
  gradient_accumulation_steps: 4   # 16 problems an update
  max_steps: 30
  learning_rate: 3.0e-4
  temperature: 1.3                 # with top_k, it tries other figures and operators, and not stray words
  top_k: 4
  eval_steps: 15
  save_steps: 5
# """
