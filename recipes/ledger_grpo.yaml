# GRPO in an environment of 8 turns, with credit for each. It needs a model that can call tools, and has not run on one.
# benchmarks/turns.py trains toy models in the same environment, at 16 turns.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
model: Qwen/Qwen2.5-1.5B-Instruct

environment: {use: "rlprm.tasks.ledger:Ledger", options: {entries: 8}}
data:
  validation: {source: episodes, size: 64}
  eval: episodes

rewards: [environment, turns]

trainer:
  preset: grpo
  max_steps: 60
  max_completion_length: 512       # with the environment's output
  eval_steps: 20
  save_steps: 20
# """
