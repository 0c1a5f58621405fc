# GRPO with a search tool over each question's own passages, for MuSiQue (github.com/StonyBrookNLP/musique) or
# HotpotQA (hotpotqa.github.io). Point it at your copy with `--data.train FILE --data.eval FILE`.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
model: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0

data:
  train: musique/musique_ans_v1.0_train.jsonl
  eval: musique/musique_ans_v1.0_dev.jsonl

tools:
  use: [search]
  search: {results: 1}
  show_context: false              # the passages are only found by searching
  max_turns: 4
  max_output_tokens: 128

warm_start: {examples: 64, epochs: 2, batch_size: 4, learning_rate: 1.0e-3}

rewards:
  - outcome
  - reference_calls

trainer:
  preset: grpo
  scale_rewards: none
  max_steps: 10
  gradient_accumulation_steps: 2
  learning_rate: 1.0e-4
  max_completion_length: 160
  per_device_eval_batch_size: 36
# """
