# A grounded PRM, or the free signal in a rollout's structure, on real reports? Allow about 4 core-hours with native bf16, and 8 without.
#     rlprm ablate recipes/tatqa_ablation.yaml --data.train DEV.json --data.eval TEST.json
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: tatqa_grpo

data: {validation: 0.2}             # for less noise in tuning

budget: {tokens: 32000, validations: 1}

rewards:
  - &outcome {preset: outcome, options: {optional_scale: true}}
  - preset: report_prm
    prm: {warm_start_seed: 100, labels: {temperature: 1.3}}   # no seed of the study

prm_check: null                    # all seeds share the PRM, which benchmarks/prm_tatqa.py measures

ablation:
  seeds: [0, 1, 2, 3, 4]
  baseline: outcome
  primary: [grounded_prm, untried_trees]
  tuning: {seed: 100, share: 1, grid: {trainer.learning_rate: [3.0e-4, 6.0e-4]}}
  arms:
    outcome: {rewards: [*outcome]}
    untried_trees: {rewards: [*outcome], tree: &tree {choose: untried, until_solved: true}}
    grounded_prm: {}
    both: {tree: *tree, tuned_as: untried_trees, seeds: [0, 1, 2]}   # so that the two differ by the PRM alone
# """
