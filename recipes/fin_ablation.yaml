# A specialised PRM, or the free signal in a rollout's structure? `rlprm ablate recipes/fin_ablation.yaml`
# It takes about 10 hours of one CPU core.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: fin_grpo

data:
  finance:
    figures: small
    wordings: [0, 1, 2, 3, 4, 5, 6, 7]
    formulas: [quick_ratio, cash_ratio, working_capital_turnover, equity_multiplier, net_debt, operating_income,
               earnings_per_share, free_cash_flow_per_share, debt_to_equity, operating_margin]
  validation: {source: finance, size: 100}
  eval:
    - {source: finance, name: as trained, size: 600}
    - {source: finance, name: unseen wording, size: 300, generator: {wordings: [8, 9, 10, 11]}}
    - source: finance
      name: unseen formulas
      size: 100
      generator: {formulas: [capital_turnover, debt_to_assets, return_on_equity, payout_ratio, interest_coverage]}

tools: {use: [calculator], max_turns: 4, max_output_tokens: 16}
warm_start: {examples: 40}
budget: {tokens: 40000, validations: 2}
trainer: {lr_scheduler_type: linear, max_completion_length: 100, per_device_eval_batch_size: 50}

rewards:
  - outcome
  - preset: grounded_prm
    credit: survivor
    weight: 3
    prm:                           # labelled from outcomes alone, which is all that the trees get
      warm_start_seed: 100         # no seed of the study
      labels: {method: monte_carlo, problems: 360, samples: 4, monte_carlo: {form: bisect, completions: 4}}
      training: {epochs: 2, evidence: {named_cells: true}}

audit: {rewards: [sprm, expert_step]}   # beside the arms

ablation:
  seeds: [0, 1, 2]
  baseline: outcome
  primary: [grounded_prm, tree_siblings]
  slices: [step_count]
  tuning: {seed: 100, share: 0.4, grid: {trainer.learning_rate: [1.5e-4, 3.0e-4]}}
  arms:
    outcome:
      seeds: [0, 1, 2, 3, 4]
      rewards: [outcome]
    tree_siblings:
      seeds: [0, 1, 2, 3, 4]
      rewards: [tree_siblings]
      tree: &tree {chains: 2, forks: 2, choose: entropy}
      trainer: &leaves {num_generations: 10, per_device_train_batch_size: 10}
    grounded_prm:
      seeds: [0, 1, 2, 3, 4]

    general_prm:                   # learns from errors planted in school maths, and reads no knowledge base
      rewards.grounded_prm.prm:
        {labels: null, warm_start_seed: null, knowledge: null, problems: {source: maths}, training: {traces: 1440}}
    prm_without_evidence:
      rewards.grounded_prm.prm: {knowledge: null, training: {evidence: {report: 0, named_cells: false}}}
    tool_calls:
      rewards: [outcome, useful_calls]
    prm_with_trees:
      rewards.outcome.credit: treerl
      tree: *tree
      trainer: *leaves
    prm_collapsed:
      rewards.grounded_prm.credit: outcome
    prm_shuffled:
      rewards.grounded_prm.prm.shuffled: true
    exact_checker:
      rewards: [outcome, {preset: exact_steps, weight: 3}]
# """
