# GRPO on an invented tenancy law, with the PRM that docs/tutorial.md trains.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: {source: questions.csv, columns: &columns {answer: Ruling, steps: Working}}
  validation: 0.2
  eval: {source: held_out.csv, columns: *columns}

warm_start: {examples: 24, epochs: 3, batch_size: 4, learning_rate: 1.0e-3}

rewards:
  - outcome
  - {name: tenancy_prm, prm: {path: prm}}

audit: {rewards: [tree_siblings], problems: 16}

trainer: {max_steps: 12, learning_rate: 1.0e-4, max_completion_length: 48, eval_steps: 6}
# """
