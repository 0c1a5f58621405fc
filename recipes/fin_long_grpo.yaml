# GRPO on generated cash flow statements of 7 to 10 steps, with a grounded PRM's step rewards.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: fin_grpo

data:
  validation: {source: finance, size: 48}
  eval: {source: finance, size: 96}
  finance: {formulas: [investable_cash, cash_surplus, net_inflow, cash_retained], min_steps: 7, max_steps: 10}

warm_start: {examples: 8, epochs: 3, batch_size: 1}

rewards:                           # no outcome reward: here many right answers are luck, and it drowns the PRM
  - preset: grounded_prm
    credit: {rule: survivor, settle: false}
    prm:
      training:
        traces: 1000
        max_tokens: 144
        evidence: {knowledge_for_question: 0, report: 0, operands: true, calculator: true}

budget: {tokens: 36000, validations: 1}
trainer:
  gradient_accumulation_steps: 2
  learning_rate: 3.0e-4
  lr_scheduler_type: linear
  top_k: 4                         # few rollouts are lost to a stray word
  max_completion_length: 220
# """
