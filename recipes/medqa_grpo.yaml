# GRPO on MedQA (github.com/jind11/MedQA), sized for a CPU. MedQA has no worked steps, so the PRM is trained on
# Monte-Carlo labels of the policy's own rollouts. It reads MedQuAD (github.com/abachaa/MedQuAD), or any documents.
# Point it at your copies with `--data.train FILE --data.eval FILE --rewards.grounded_prm.prm.knowledge FOLDER`.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
model: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0

data:
  train: MedQA/questions/US/train.jsonl
  eval: {source: MedQA/questions/US/test.jsonl, size: 96}

rewards:
  - outcome
  - preset: grounded_prm
    credit: survivor
    prm:
      knowledge: MedQuAD
      labels: {method: monte_carlo, problems: 128, samples: 2, monte_carlo: {completions: 4}}
      training: {evidence: {report: 0}}

trainer:
  preset: grpo
  max_steps: 4
  learning_rate: 1.0e-4
  max_completion_length: 96
  per_device_eval_batch_size: 48
# """
