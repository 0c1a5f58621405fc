# The PRM against the free signal in trees, on equal budgets: `rlprm ablate ablation.yaml`
extends: recipe.yaml
budget: {tokens: 12000, validations: 2}
audit: {rewards: []}
ablation:
  seeds: [0, 1, 2]
  primary: [prm, trees]
  arms:
    outcome: {rewards: [outcome]}
    prm: {}
    trees: {rewards: [tree_siblings], tree: {chains: 2}}
