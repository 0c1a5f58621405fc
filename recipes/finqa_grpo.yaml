# GRPO with grounded step rewards on FinQA (github.com/czyssrs/FinQA), sized for a CPU.
# Point it at your copy, or at TAT-QA, with `--data.train FILE --data.eval FILE`.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
model: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0

data:
  train: FinQA/dataset/train.json
  validation: 0.05                 # held out of the training file, by report page
  eval: FinQA/dataset/test.json
  max_context_chars: 600

warm_start: {examples: 96, epochs: 1, batch_size: 4, learning_rate: 1.0e-3}

rewards:
  - preset: outcome
    options: {optional_scale: true}   # FinQA's gold values leave out the report's "in millions"
  - preset: grounded_prm
    prm:
      training: {traces: 400}

trainer:
  preset: grpo
  max_steps: 10
  learning_rate: 1.0e-4
  max_completion_length: 64
  per_device_eval_batch_size: 48
  eval_steps: 10
# """
