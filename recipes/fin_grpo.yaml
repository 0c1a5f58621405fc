# The quick start: GRPO on generated finance problems, with outcome accuracy and a grounded PRM's step rewards.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
model: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0
lora: {r: 16, lora_alpha: 32}      # null trains all weights

data:
  train: finance
  validation: {source: finance, size: 96}
  eval: {source: finance, size: 200}
  finance:                         # an easy slice, within reach of a 135M model
    years: 1
    figures: digits
    formulas: [quick_ratio, cash_ratio, working_capital_turnover, equity_multiplier, net_debt, operating_income,
               earnings_per_share, free_cash_flow_per_share]

warm_start: {examples: 32, epochs: 3, batch_size: 4, learning_rate: 1.0e-3}

rewards:
  - outcome
  - preset: grounded_prm
    credit: survivor               # with the weight, it outweighs the lucky guesses that one-digit answers allow
    weight: 3

trainer:
  preset: grpo
  max_steps: 36
  learning_rate: 1.0e-4
  max_completion_length: 72
  eval_steps: 18
# """
