# GRPO on FinQA (github.com/czyssrs/FinQA) for a node of 8 GPUs, with Fin-PRM's settings. It has had only dry runs.
# accelerate launch --config_file launch/zero3.yaml --num_processes 8 recipes/finqa_7b.yaml
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
model: Qwen/Qwen2.5-7B-Instruct
lora: null

data:
  train: FinQA/dataset/train.json
  validation: 0.05
  eval: FinQA/dataset/test.json
  max_context_chars: 9000

rewards:                           # equal weights, as in the paper, which gives its PRM no credit by step
  - {preset: outcome, options: {optional_scale: true}}
  - preset: grounded_prm
    credit: survivor
    prm:
      labels: {method: monte_carlo, problems: 3000, samples: 2}
      training:                    # the paper trains all weights, at 2e-5; with LoRA, it fits on each GPU
        backbone: Qwen/Qwen3-8B
        lora: {r: 16}
        epochs: 3
        batch_size: 8
        max_tokens: 8192
        trajectory_weight: 1
        evidence: {report: 3, calculator: true}
      placement: {batch_tokens: 16384}

trainer:
  preset: grpo
  num_generations: 6
  per_device_train_batch_size: 6
  gradient_accumulation_steps: 4   # 32 problems an update, on 8 ranks
  learning_rate: 1.0e-6
  beta: 0.001
  max_completion_length: 1024
  per_device_eval_batch_size: 16
  eval_steps: 20
  save_steps: 20
# """
